"""The program that a child runs: load the sessions, answer calls, close the sessions."""

import contextlib
import fcntl
import mmap
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping

from carpool_batching.core.errors import as_session_error
from carpool_batching.core.layout import Buffer
from carpool_batching.core.session import Session
from carpool_batching.process import messages
from carpool_batching.process.channel import SIDE_VARIABLE, Channel, Message
from carpool_batching.process.factory import load_factory

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def main(socket_fd: int, lifeline_fd: int, shared_fd: int) -> None:
    """See `ChildProcess` for what the three descriptors are."""
    os.set_inheritable(socket_fd, False)
    os.set_inheritable(lifeline_fd, False)
    _leave_stopping_to_the_parent()
    _die_with_the_parent(lifeline_fd)
    channel = Channel(socket.socket(fileno=socket_fd))
    # A fork that kept the socket open would hide this process's death from the parent.
    os.register_at_fork(after_in_child=channel.close)
    try:
        _load_and_serve(channel, shared_fd)
    finally:
        # The parent takes the end of the stream for the end of the process, exit handlers and all.
        channel.socket.detach()


def side_channel() -> Channel:
    """For a factory whose worker was given `aside`. Call it once."""
    descriptor = int(os.environ.pop(SIDE_VARIABLE))
    os.set_inheritable(descriptor, False)
    return Channel(socket.socket(fileno=descriptor))


def _load_and_serve(channel: Channel, shared_fd: int) -> None:
    calls_taken = mmap.mmap(shared_fd, 1)
    try:
        with os.fdopen(shared_fd, "rb") as file:
            file.seek(1)
            factory = load_factory(file)
        sessions = dict(factory())
        ready = messages.encode_specs({name: session.spec for name, session in sessions.items()})
    except BaseException as error:
        message = str(error) or type(error).__name__
        channel.send(messages.encode_error(as_session_error(error).code, message, error))
        return
    with contextlib.ExitStack() as cleanup, contextlib.suppress(EOFError, ConnectionError):
        for session in sessions.values():
            cleanup.callback(session.close)
        channel.send(ready)
        while True:
            channel.send(_answer(channel.receive(), sessions, calls_taken))


def _answer(
    message: Message, sessions: Mapping[str, Session], calls_taken: mmap.mmap
) -> list[Buffer]:
    calls_taken[0] = (calls_taken[0] + 1) % 256
    try:
        signature, feeds, fetches, targets, options = messages.decode_call(message)
        return messages.encode_outputs(sessions[signature].run(feeds, fetches, targets, options))
    except BaseException as error:
        told = as_session_error(error)
        return messages.encode_error(told.code, told.message, error)


def _leave_stopping_to_the_parent() -> None:
    """A service manager signals every process at once, while the parent has yet to drain."""
    # Not SIG_IGN, which the programs that the model starts would inherit.
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)

    def restore() -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)

    # Blocked across a fork, or one that is terminated at once would miss the signal.
    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS),
        after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS),
        after_in_child=restore,
    )


def _die_with_the_parent(lifeline_fd: int) -> None:
    """Has this process group killed when the lifeline closes, without any help from Python.

    PR_SET_PDEATHSIG would fire when the thread that started us ends, and would miss our children.
    """
    if sys.platform == "linux":
        fcntl.fcntl(lifeline_fd, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline_fd, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline_fd, fcntl.F_SETFL, os.O_ASYNC)
    else:
        watch = "trap '' INT TERM; read line; kill -KILL 0"
        subprocess.Popen(["/bin/sh", "-c", watch], stdin=lifeline_fd)
    closed_already = select.poll()
    closed_already.register(lifeline_fd, select.POLLIN)
    if closed_already.poll(0):
        sys.exit(1)
