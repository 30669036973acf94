"""Converts a repository once, in a child process, and keeps the result under its files' hash."""

import hashlib
import importlib.util
import itertools
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

from carpool_batching.core.cpus import usable_cpus
from carpool_server.backends.options import LoadError
from carpool_server.backends.text import files
from carpool_server.backends.text.repository import Repository

logger = logging.getLogger(__name__)

TOKENIZER_ONLY, STATES, SCORES = "tokenizer", "states", "scores"
ONNX_FILE = "model.onnx"
UNPADDED_FILE = "unpadded.onnx"
"""The same weights under a graph that skips padding, where that gives the same answers."""
WHY_NOT = "why_not.txt"
"""In place of the ONNX file, where there can be none."""

# Raise it when the exporter has come to make something better of the same files.
_RECIPE = 3
_TOOLS = ("torch", "transformers", "onnxscript")
_TOOLS_USED = "tools.txt"
_PROGRESS_SECONDS = 10
_UNUSED_SECONDS = 30 * 86400
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[5:]; "
    "from carpool_server.backends.text.exporter import main; main(*sys.argv[1:5])"
)


@contextmanager
def converted(repository: Repository, wanted: str, cache_dir: Path, title: str) -> Iterator[Path]:
    """A folder with a `tokenizer.json` and, unless that is all that is wanted, the export."""
    place = cache_dir / "exports" / _key(repository.folder, wanted)
    if not _is_usable(place):
        try:
            place.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(place.with_suffix(".lock"))
            held = lock.acquire()
        except OSError as error:
            logger.warning("%s is converted at each start, for want of a cache: %s", title, error)
            with tempfile.TemporaryDirectory(prefix="carpool-export-") as scratch:
                _convert(repository, Path(scratch), wanted, title)
                yield Path(scratch)
            return
        with held:
            if not _is_usable(place):  # Or another server has just made it.
                _fill(place, repository, wanted, title)
    with suppress(OSError):
        place.touch()
    yield place


def _key(folder: Path, wanted: str) -> str:
    digest = hashlib.sha256(f"{wanted} {_RECIPE}".encode())
    for file in sorted(folder.iterdir()):
        is_needed = file.name in (files.CONFIG, *files.TOKENIZER_FILES)
        if is_needed or (wanted != TOKENIZER_ONLY and files.is_weights(file.name)):
            with file.open("rb") as stream:
                digest.update(file.name.encode() + hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()[:32]


def _is_usable(place: Path) -> bool:
    """An export that failed is tried again with other releases of the tools."""
    if not (place / _TOOLS_USED).exists():
        return False
    return not (place / WHY_NOT).exists() or (place / _TOOLS_USED).read_text() == _tools()


def _tools() -> str:
    try:
        return " ".join(map(version, _TOOLS))
    except PackageNotFoundError:
        return ""


def _fill(place: Path, repository: Repository, wanted: str, title: str) -> None:
    draft = place.with_suffix(".draft")
    for stale in (draft, place):
        shutil.rmtree(stale, ignore_errors=True)
    draft.mkdir()
    try:
        _convert(repository, draft, wanted, title)
        if _key(repository.folder, wanted) != place.name:
            raise LoadError("its files changed while it was being converted")
        (draft / _TOOLS_USED).write_text(_tools())
        for file in draft.iterdir():
            with file.open("rb") as stream:
                os.fsync(stream.fileno())
        draft.rename(place)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    for other in place.parent.iterdir():
        with suppress(OSError):
            if other.is_dir() and other.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                shutil.rmtree(other)


def _convert(repository: Repository, target: Path, wanted: str, title: str) -> None:
    job = "Converting the tokeniser of %s" if wanted == TOKENIZER_ONLY else "Exporting %s to ONNX"
    job %= title
    if missing := [name for name in _TOOLS if importlib.util.find_spec(name) is None]:
        raise LoadError(
            f"{job[0].lower()}{job[1:]} needs {missing[0]}, which is not installed: "
            "pip install 'carpool-serving[text]'"
        )
    logger.info("%s. This is done once, and may take a minute", job)
    arguments = [repository.folder, target, wanted, repository.max_tokens, *sys.path]
    started = time.monotonic()
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": str(usable_cpus())},
            start_new_session=True,  # It ends when its input does, and not on our Ctrl-C.
        ) as child,
        # It is drawn only on a terminal.
        tqdm(desc=job, bar_format="{desc}: {elapsed}", disable=None, leave=False) as line,
    ):
        for seconds in itertools.count(1):
            with suppress(subprocess.TimeoutExpired):
                child.wait(1)
                break
            line.refresh()
            if line.disable and seconds % _PROGRESS_SECONDS == 0:
                logger.info("%s: %d s so far", job, seconds)
        output.seek(0)
        last_line = output.read().decode(errors="replace").strip().rpartition("\n")[2]
    if child.returncode < 0:
        raise LoadError(f"its export got signal {-child.returncode}; is there enough memory?")
    if child.returncode:
        raise LoadError(f"cannot convert {title}: {last_line}")
    logger.info("%s took %.0f s", job, time.monotonic() - started)
