"""Notices the errors after which CUDA fails every call until the process has been replaced."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from carpool_batching import DEFAULT_OPTIONS, RunOptions, Session, SessionError, Tensors
from carpool_batching.process import ProcessRuined

ruins: list[str] = []
"""Why this process can no longer use CUDA. It outlasts the versions that found out."""

# PyTorch and ONNX Runtime give CUDA's description of an error. CuPy gives the runtime's name for
# it, and TensorFlow the driver's.
_STICKY = re.compile(
    "device-side assert|illegal memory access|illegal instruction was|misaligned address"
    "|unspecified launch failure|launch timed out and was terminated|hardware stack error"
    "|invalid program counter|not supported on global/shared address space"
    "|uncorrectable ecc error|uncorrectable nvlink error|invalid access of peer gpu memory"
    "|cuda_?error_?(assert|illegal_?(address|instruction)|misaligned_?address|invalid_?pc"
    "|launch_?(failure|failed|timeout)|hardware_?stack_?error|invalid_?address_?space"
    "|(ecc|nvlink)_?uncorrectable)"
)
_MENTIONS_GPU = re.compile("cuda|gpu")
# No framework reports a fault of the device as one of these, and they often quote their input.
_ABOUT_INPUT = (SessionError, ValueError, LookupError, TypeError, OSError)


class CudaWatch(Session):
    """Raises `ProcessRuined` in place of such an error."""

    def __init__(self, session: Session) -> None:
        self.spec = session.spec
        self.shares_memory = session.shares_memory
        self.ruin = ""
        self._session = session

    def run(
        self,
        feeds: Tensors,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Tensors:
        try:
            return self._session.run(feeds, fetches, targets, options)
        except Exception as error:
            if (fault := _sticky_fault(error, feeds)) is None:
                raise
            if not self.ruin:
                self.ruin = f"an error has ruined the process's CUDA context: {fault}"
                ruins.append(self.ruin)
            raise ProcessRuined(self.ruin) from error

    def close(self) -> None:
        self._session.close()


def _sticky_fault(error: BaseException, feeds: Tensors) -> str | None:
    """A true fault that this request happens to quote is found by the next, which fails too."""
    for link in _chain(error):
        text = "" if isinstance(link, _ABOUT_INPUT) else str(link).lower()
        faults = [match[0] for match in _STICKY.finditer(text)]
        if faults and _MENTIONS_GPU.search(text):
            sent = _letters(b"".join(_as_text(feeds)))
            if not any(_letters(fault.encode()) in sent for fault in faults):
                return faults[0]
    return None


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    for link in chain:
        chain += [e for e in (link.__cause__, link.__context__) if e and e not in chain]
    return chain


def _as_text(feeds: Tensors) -> Iterator[bytes]:
    """Whatever a model might read as text: strings, bytes, and characters sent as numbers."""
    for feed in feeds.values():
        if feed.dtype.hasobject:
            for item in feed.flat:
                yield item if isinstance(item, bytes) else str(item).encode(errors="ignore")
        elif feed.dtype.kind in "iuf":
            with np.errstate(invalid="ignore"):
                yield feed.astype(np.uint8).tobytes()


def _letters(text: bytes) -> bytes:
    """A model may change the case or the spacing of what it quotes."""
    return re.sub(rb"[^a-z]+", b"", text.lower())
