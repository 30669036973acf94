"""The parent's hold on one child, from its start to its end."""

import contextlib
import mmap
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from typing import BinaryIO

from carpool_batching.core.layout import Buffer
from carpool_batching.process.channel import SIDE_VARIABLE, Channel, Message

# Arguments: the name (for `ps`), three descriptors, then the parent's sys.path.
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[5:]; "
    "from carpool_batching.process.child import main; main(*map(int, sys.argv[2:5]))"
)
_THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS"),
    *("VECLIB_MAXIMUM_THREADS", "NUMEXPR_NUM_THREADS", "NUMBA_NUM_THREADS", "RAYON_NUM_THREADS"),
    "TF_NUM_INTRAOP_THREADS",
)
_LONGEST_POLL_S = 86400.0  # `poll` counts milliseconds in a C int.


class ChildLost(Exception):
    """The child has been ended and reaped. The text says what became of it."""

    def __init__(self, fate: str, *, during_call: bool) -> None:
        super().__init__(fate)
        self.during_call = during_call


class ChildProcess:
    """One child. A single thread at a time uses it, except where a method says otherwise.

    The child gets three descriptors. The socket carries messages. The lifeline is a pipe that
    nobody writes to; the child dies when our end closes. The shared file holds the factory, after
    one byte in which the child counts the calls it has taken, so that we can tell at no cost
    whether it died before a call or during it.
    """

    def __init__(
        self,
        name: str,
        factory: bytes,
        intra_op_threads: int | None,
        aside: Callable[[Channel], object] | None = None,
    ) -> None:
        environment = dict(os.environ)
        if intra_op_threads is not None:
            environment |= dict.fromkeys(_THREAD_VARIABLES, str(intra_op_threads))
        self.started_at = time.monotonic()
        self._calls_sent = 0
        self._ended = False
        self._ending = threading.Lock()
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            our_socket, their_socket = socket.socketpair()
            theirs.enter_context(their_socket)
            self._channel = ours.enter_context(contextlib.closing(Channel(our_socket)))
            their_lifeline, our_lifeline = os.pipe()
            theirs.callback(os.close, their_lifeline)
            self._lifeline = ours.enter_context(os.fdopen(our_lifeline, "wb", 0))
            shared = theirs.enter_context(_anonymous_file())
            shared.writelines([b"\0", factory])
            shared.flush()
            self._calls_taken = ours.enter_context(mmap.mmap(shared.fileno(), 1))
            passed = (their_socket.fileno(), their_lifeline, shared.fileno())
            command = [sys.executable, "-u", "-X", "faulthandler", "-c", _BOOTSTRAP, name]
            side_fds = []
            if aside:
                our_side, their_side = socket.socketpair()
                side_fds.append(theirs.enter_context(their_side).fileno())
                environment[SIDE_VARIABLE] = str(side_fds[0])
                aside(Channel(our_side))
            self._process = subprocess.Popen(
                [*command, *map(str, passed), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                env=environment,
                pass_fds=(*passed, *side_fds),
                start_new_session=True,  # Out of reach of the signals sent to our process group.
            )
            self._resources = ours.pop_all()
        self.pid = self._process.pid
        _children.add(self)

    def has_spoken(self, timeout: float) -> bool:
        """Waits for the child to send something or to end."""
        if self._ended:
            return True
        poll = select.poll()
        poll.register(self._channel.socket, select.POLLIN)
        return bool(poll.poll(1000 * min(max(timeout, 0.0), _LONGEST_POLL_S)))

    def has_hung_up(self) -> bool:
        """Whether the child has ended. Any thread may ask, but during a call it is only a hint."""
        poll = select.poll()
        try:
            poll.register(self._channel.socket, select.POLLHUP)
        except ValueError:  # It has been closed.
            return True
        return bool(poll.poll(0))

    def exchange(self, call: list[Buffer] | None, timeout: float | None) -> Message:
        """Sends `call`, if any, and returns the child's next message. Raises `ChildLost`."""
        if self._ended:
            raise ChildLost("belongs to the process that this one forked from", during_call=False)
        try:
            if self._channel.socket.gettimeout() != timeout:
                self._channel.socket.settimeout(timeout)
            if call is not None:
                self._calls_sent += 1
                self._channel.send(call)
            return self._channel.receive()
        except BaseException as error:
            # Whatever went wrong, the stream has stopped part-way through a turn.
            self.kill()
            during_call = self._calls_taken[0] == self._calls_sent % 256
            self.close()
            if not isinstance(error, Exception):
                raise
            raise ChildLost(self._fate(error, timeout), during_call=during_call) from None

    def close(self, grace: float = 0.0) -> None:
        """Gives the child `grace` seconds to close its sessions and exit, then kills it."""
        try:
            if grace and not self._ended:
                with contextlib.suppress(OSError):
                    self._channel.socket.shutdown(socket.SHUT_WR)
                self.has_spoken(grace)
        finally:
            self.kill()
            self._resources.close()

    def kill(self) -> None:
        """Ends the child and whatever it started, and reaps it. Any thread may."""
        with self._ending:
            # The child is reaped only here, so until now its id cannot have been given away.
            if not self._ended:
                self._ended = True
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.pid, signal.SIGKILL)
                self._process.wait()

    def disown(self) -> None:
        """In a fork of the parent, lets go of the child without harming it."""
        self._ended = True
        self._ending = threading.Lock()
        self._resources.close()

    def _fate(self, error: Exception, timeout: float | None) -> str:
        if isinstance(error, TimeoutError):
            return f"ran past its limit of {timeout:g} s and was killed"
        if not isinstance(error, EOFError | ConnectionError):
            return f"was killed because its reply could not be read ({error!r})"
        status = self._process.returncode
        if status >= 0:
            return f"exited with code {status}"
        if status == -signal.SIGKILL:
            return "was killed by SIGKILL (perhaps for want of memory)"
        names = {number.value: number.name for number in signal.Signals}
        return f"was killed by {names.get(-status, f'signal {-status}')}"


def _anonymous_file() -> BinaryIO:
    if sys.platform == "linux":  # Where a container may have no folder to write to.
        return os.fdopen(os.memfd_create("carpool-worker"), "w+b")
    return tempfile.TemporaryFile()


def _disown_children() -> None:
    """A fork that held the lifelines would keep the children alive after their parent."""
    for child in list(_children):
        child.disown()


_children: weakref.WeakSet[ChildProcess] = weakref.WeakSet()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown_children)
