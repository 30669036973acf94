"""Writes a file whole or not at all."""

import os
import secrets
import shutil
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from carpool_server.cli.common.errors import UserError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """The file takes the place of `path` if the block ends well, and is removed otherwise."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".carpool-{secrets.token_hex(4)}.partial")
    try:
        _check_replaceable(target)
        with ExitStack() as undo:
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) is signal.SIG_DFL:  # Under nohup, SIGHUP is ignored.
                    undo.callback(signal.signal, number, signal.signal(number, _exit))
            undo.callback(partial.unlink, missing_ok=True)
            with partial.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
    except OSError as error:
        cause = error.strerror or error
        raise UserError(f"cannot write {path}: {cause}; choose another --output") from None


def _check_replaceable(target: Path) -> None:
    if not target.parent.is_dir():
        raise OSError(f"there is no folder {target.parent}")
    if target.exists() and not target.is_file():
        raise OSError("it is not a file")
    if target.exists() and not os.access(target, os.W_OK):
        raise OSError("it is read-only")


def _exit(number: int, _: object) -> None:
    """Unlike the signal's own action, this unwinds the stack."""
    raise SystemExit(128 + number)
