"""Errors that ruin a CUDA context, raised by models that only pretend to use one."""

import numpy as np
import pytest

from carpool_batching import FunctionSession, InvalidInput
from carpool_batching.process import ProcessRuined
from carpool_client import CarpoolError
from carpool_server.backends import cuda_faults
from support.loading import PythonModel, served

ASSERT = "CUDA error: device-side assert triggered"
BODY = f"""
    if (x == -12345).any():
        self.ruined = True
    if hasattr(self, "ruined"):
        raise RuntimeError("{ASSERT}")
    return {{"y": x}}
"""


@pytest.fixture(autouse=True)
def mend_this_process():
    yield
    cuda_faults.ruins.clear()


def raised_by(error, **feeds):
    def run(**_):
        raise error

    with pytest.raises((type(error), ProcessRuined)) as caught:
        cuda_faults.CudaWatch(FunctionSession(run)).run(feeds)
    return caught.value


@pytest.mark.parametrize(
    "text",
    [
        f"{ASSERT}\nCUDA kernel errors might be asynchronously reported at some other API call",
        "CUDA error: misaligned address",
        "CUDA error: unspecified launch failure",
        "CUDA error: uncorrectable ECC error encountered",
        "[ONNXRuntimeError] : 1 : FAIL : CUDA failure 700: an illegal memory access was met",
        "could not synchronize on CUDA context: CUDA_ERROR_ILLEGAL_ADDRESS",
        "failed to query event: CUDA_ERROR_LAUNCH_FAILED",
        "cudaErrorAssert: device-side assert triggered",
    ],
)
def test_lasting_errors_are_known(text):
    assert isinstance(raised_by(RuntimeError(text), x=np.arange(300)), ProcessRuined)
    assert len(cuda_faults.ruins) == 1


def test_a_lasting_error_is_known_behind_the_models_own():
    error = InvalidInput("bad ids")
    error.__context__ = RuntimeError(ASSERT)
    assert isinstance(raised_by(error), ProcessRuined)


@pytest.mark.parametrize(
    ("error", "sent"),
    [
        (RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB"), np.zeros(1)),
        (RuntimeError("CUDA error: invalid argument"), np.zeros(1)),
        (RuntimeError("misaligned address in the postal record"), np.zeros(1)),
        (KeyError(ASSERT), np.zeros(1)),
        (InvalidInput(ASSERT), np.zeros(1)),
        (RuntimeError(ASSERT), np.array([ASSERT.upper()], object)),
        (RuntimeError(ASSERT), np.array([ASSERT.encode()], object)),
        (RuntimeError(ASSERT), np.array(ASSERT.split(), object)),
        (RuntimeError(ASSERT), np.array(list(ASSERT.encode()), np.int64)),
    ],
)
def test_other_errors_and_a_callers_own_words_pass_through(error, sent):
    assert raised_by(error, x=sent) is error
    assert cuda_faults.ruins == []


def test_a_worker_is_replaced(tmp_path):
    with served(PythonModel(tmp_path, BODY).folder, isolation="process") as m:
        with pytest.raises(CarpoolError, match="device-side assert"):
            m.run(x=[[-12345, 0]])
        assert m.run(x=[[1, 2]])["y"].tolist() == [[1, 2]]
        assert m.version.restarts() == 1
        assert m.server.health.why_not_live() is None


def test_the_servers_own_process_is_no_longer_live(tmp_path):
    with served(PythonModel(tmp_path, BODY).folder, isolation="thread") as m:
        assert m.server.health.why_not_live() is None
        with pytest.raises(CarpoolError, match="device-side assert"):
            m.run(x=[[-12345, 0]])
        assert "ruined the process's CUDA context" in m.version.trouble()
        assert m.server.health.why_not_live() == m.version.trouble()
