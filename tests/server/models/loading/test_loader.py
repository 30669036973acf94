"""Each setting of a model, from its file to what a caller sees."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest
from grpc import StatusCode

from carpool_batching import PoolOptions, Scheduler
from carpool_client import CarpoolError
from carpool_server.backends import DEFAULT_SIGNATURE, backend_for
from carpool_server.models.loading import copies
from carpool_server.models.loading.context import LoadContext
from carpool_server.models.loading.loader import load_version
from carpool_server.settings import ModelSettings
from support.loading import PythonModel, served
from support.models import half_plus_two, identity
from support.servers import metric

NO_TRIALS = "warmup.enabled = false\nbatching.safety_check = false\n"
TOKENS = ("int64", (None, None))
ROW = {"x": [[1, 2]]}


def when_full(rows):
    return f"{NO_TRIALS}batching.max_batch_size = {rows}\nbatching.batch_timeout_ms = 60000\n"


def refusal(m, fetches=None, **feeds):
    with pytest.raises(CarpoolError) as caught:
        m.run(fetches, **feeds)
    return caught.value


def test_attrs_batch_sizes_and_splitting(tmp_path):
    model = PythonModel(tmp_path)
    x = np.arange(22.0).reshape(11, 2)
    toml = "attrs.scale = 3\nbatching.allowed_batch_sizes = [4, 8]\nbatching.batch_timeout_ms = 0"
    with served(model.folder, NO_TRIALS + toml) as m:
        assert m.run(x=x)["y"].tolist() == (3 * x).tolist()
        assert sorted(model.sizes()) == [4, 8]


def test_max_batch_bytes(tmp_path):
    model = PythonModel(tmp_path)
    with served(model.folder, NO_TRIALS + "batching.max_batch_bytes = 16") as m:
        m.run(x=np.ones((6, 2)))
        assert model.sizes() == [2, 2, 2]


@pytest.mark.parametrize("limit", ["max_queued_rows = 2", "max_queued_bytes = 16"])
def test_limits_on_the_queue(tmp_path, limit):
    with served(PythonModel(tmp_path).folder, f"{when_full(8)}batching.{limit}") as m:
        feeds = {"x": np.ones((2, 2), np.float32)}
        waiting = m.signature.session.submit(feeds, on_done=lambda _: None)
        assert refusal(m, **ROW).code is StatusCode.UNAVAILABLE
        waiting.cancel()


@pytest.mark.parametrize(("rerun", "failures"), [("true", 1), ("false", 2)])
def test_rerun_failed(tmp_path, rerun, failures):
    model = PythonModel(tmp_path, "assert x.min() >= 0\nreturn {'y': x}")
    with served(model.folder, f"{when_full(2)}batching.rerun_failed = {rerun}") as m:
        outcomes = m.run_all([ROW, {"x": [[-1, 0]]}])
        assert sum(isinstance(each, CarpoolError) for each in outcomes) == failures


def test_pad_and_trim(tmp_path):
    model = PythonModel(tmp_path, x=TOKENS, y=TOKENS)
    with served(model.folder, when_full(2) + 'batching.pad.x = 9\nbatching.trim.y = "x"') as m:
        outcomes = m.run_all([{"x": [[1]]}, {"x": [[2, 3]]}])
        assert [out["y"].tolist() for out in outcomes] == [[[1]], [[2, 3]]]
        assert sorted(model.calls()[0]["x"]) == [[1, 9], [2, 3]]


@pytest.mark.parametrize(
    ("toml", "cause"),
    [
        ("batching.pad.x = 0", "'x' is padded but 'mask' is not"),
        ("batching.pad.X = 0", "batching.pad: there is no input 'X', only x, mask"),
        ('batching.trim.y = "ids"', "batching.trim: there is no input 'ids'"),
        ('batching.shared_inputs = "z"', "there is no input 'z'"),
        ('inputs.x.dtype = "int32"', "declared as int32[?, ?], but the model has int64[?, ?]"),
        ("inputs.x.shape = [-1]", "declared as int64[?], but the model has int64[?, ?]"),
        ("inputs.x.max_shape = [512]", "needs one entry for each dimension of int64[?, ?]"),
        ("inputs.x = { shape = [-1, 2], reshape = [-1, 3] }", "as many elements"),
        ('execution.signature = "other"', "there is no signature 'other', only serving_default"),
        ('execution.device = "cuda"', "cuda"),
        ('execution.imports = "no_such_module"', "cannot import 'no_such_module'"),
        ('execution.pool = "big"', "there is no pool 'big'"),
        ('execution.file = "other.py"', "there is no 'other.py'"),
        ('execution.file = "../model.py"', "expected the name of a file"),
    ],
)
def test_settings_that_misfit_the_model_are_refused_at_load(tmp_path, toml, cause):
    with served(PythonModel(tmp_path, x=TOKENS, y=TOKENS, mask=TOKENS).folder, toml) as m:
        assert cause in m.error
        assert not m.server.registry.served_versions()


def test_513_tokens_are_the_callers_error(tmp_path):
    model = PythonModel(tmp_path, x=TOKENS, y=TOKENS)
    with served(model.folder, NO_TRIALS + "inputs.x.max_shape = [-1, 512]") as m:
        assert m.run(x=[[1] * 512])["y"].shape == (1, 512)
        error = refusal(m, x=[[1] * 513])
        assert error.code is StatusCode.INVALID_ARGUMENT
        assert "'x' has shape [1, 513], expected at most 512" in str(error)
        assert model.sizes() == [1]


def bounded_model(root):
    setup = "self.inputs = {'x': TensorSpec('float32', (None, 2), max_shape=(3, None))}"
    return PythonModel(root, "assert len(x) <= 3\nreturn {'y': x}", setup=setup)


def test_the_models_own_bound_on_rows_splits_requests_and_the_users_refuses_them(tmp_path):
    toml = "batching.allowed_batch_sizes = [2, 8]\ninputs.x.max_shape = [10, -1]"
    x = np.arange(20.0).reshape(10, 2)
    with served(bounded_model(tmp_path).folder, toml) as m:
        assert m.run(x=x)["y"].tolist() == x.tolist()
        assert "at most 10" in str(refusal(m, x=np.ones((11, 2))))


def test_unbatched_the_models_own_bound_refuses(tmp_path):
    toml = 'batching.mode = "off"\ninputs.x.max_shape = [10, -1]'
    with served(bounded_model(tmp_path).folder, toml) as m:
        assert "at most 3" in str(refusal(m, x=np.ones((4, 2))))


def test_reshape(tmp_path):
    toml = """
        inputs.x = { shape = [-1, 4, -1], reshape = [-1, 2, 2, -1] }
        outputs.y = { shape = [-1, 1], reshape = [-1] }
    """
    body = "return {'y': x[:, 1, 0].sum(axis=1)}"
    model = PythonModel(tmp_path, body, ("int64", (None, 2, 2, None)), ("int64", (None,)))
    with served(model.folder, toml) as m:
        assert (m.signature.mode, str(m.signature.spec.inputs["x"])) == ("batch", "int64[?, 4, ?]")
        assert m.run(x=np.arange(24).reshape(2, 4, 3))["y"].tolist() == [[21], [57]]


def test_an_output_that_does_not_fit_its_reshape_is_the_models_fault(tmp_path):
    folder = identity(tmp_path / "m" / "model.onnx", "float32", None).parent
    with served(folder, "outputs.y = { shape = [4], reshape = [2, 2] }") as m:
        assert m.run(x=np.eye(2))["y"].tolist() == [1, 0, 0, 1]
        error = refusal(m, x=np.ones((4, 1)))
        assert error.code is StatusCode.INTERNAL
        assert "shape [4, 1], expected [2, 2]" in str(error)


def test_declaring_shapes_lets_a_model_of_unknown_rank_be_merged(tmp_path):
    folder = identity(tmp_path / "m" / "model.onnx", "float32", None).parent
    with served(folder, when_full(2) + "inputs.x.shape = [-1, 2]") as m:
        assert [out.metadata.batch_size for out in m.run_all([ROW, ROW])] == [2, 2]
        assert refusal(m, x=[[1, 2, 3]]).code is StatusCode.INVALID_ARGUMENT


def test_map_with_a_shared_input(tmp_path):
    one = ("float32", (1, 2))
    model = PythonModel(tmp_path, "return {'y': x + feeds['b']}", one, one, b=("float32", (2,)))
    with served(model.folder, 'batching = { mode = "map", shared_inputs = "b" }') as m:
        assert m.run(x=[[1, 2], [3, 4]], b=[10, 20])["y"].tolist() == [[11, 22], [13, 24]]
        assert model.sizes() == [1, 1]


def test_max_rows_in_flight(tmp_path):
    settings = {"batching": {"mode": "map", "max_rows_in_flight": 3}}
    path, paused = half_plus_two(tmp_path / "m.onnx", 2), Scheduler({"default": PoolOptions(0)})
    version = load_version(
        "m", 1, path, ModelSettings.model_validate(settings), LoadContext(paused)
    )
    session = version.signature().session
    session.submit({"x": np.ones((50, 2), np.float32)}, on_done=lambda _: None)
    assert session.queued_rows() == 3
    version.abort()
    version.close()


def test_instances_run_at_once_in_the_named_pool(tmp_path, monkeypatch):
    monkeypatch.setattr(threading, "meeting", threading.Barrier(3, timeout=30), raising=False)
    body = """
        threading.meeting.wait()
        return {"y": [threading.current_thread().name]}
    """
    model = PythonModel(tmp_path, body, y=("string", (1,)))
    toml = 'execution = { pool = "big", instances = 3 }'
    with served(model.folder, toml, pools={"big": {"threads": 3}}) as m:
        threads = {out["y"][0] for out in m.run_all([ROW] * 3)}
    assert threads == {"carpool-big-0", "carpool-big-1", "carpool-big-2"}
    assert len({call["copy"] for call in model.calls()}) == 3


@pytest.mark.parametrize(
    ("cpus", "pool", "execution", "instances"),
    [
        (1, (2, 1), {}, 1),
        (16, (4, 4), {}, 4),
        (16, (4, 4), {"intra_op_threads": 8}, 2),
        (16, (64, 1), {}, 16),
        (2, (2, 1), {"intra_op_threads": 8}, 1),
    ],
)
def test_default_instances_fit_the_cpu_quota(
    tmp_path, monkeypatch, cpus, pool, execution, instances
):
    monkeypatch.setattr(copies, "usable_cpus", lambda: cpus)
    settings = ModelSettings.model_validate({"execution": execution})
    scheduler = Scheduler({"default": PoolOptions(*pool)})
    version = load_version(
        "m", 1, half_plus_two(tmp_path / "m.onnx"), settings, LoadContext(scheduler)
    )
    version.close()
    assert version.instances == instances


@pytest.mark.parametrize(("pool", "threads"), [({"intra_op_threads": 2}, 2), ({"threads": 9}, 5)])
def test_a_pool_that_declares_intra_op_threads_caps_its_models(tmp_path, pool, threads):
    model = PythonModel(tmp_path, "return {'y': x * int(os.environ['OMP_NUM_THREADS'])}")
    with served(model.folder, "execution.intra_op_threads = 5", None, pools={"default": pool}) as m:
        assert m.run(**ROW)["y"][0, 0] == threads


@pytest.mark.parametrize(("execution", "is_on"), [({}, True), ({"memory_arena": False}, False)])
def test_onnx_runtimes_memory_arena(tmp_path, execution, is_on):
    settings = ModelSettings.model_validate({"execution": execution})
    path = half_plus_two(tmp_path / "m.onnx", 2)
    loaded = copies.Copies(
        "m", path, backend_for(path), settings, LoadContext(Scheduler({"default": PoolOptions(1)}))
    )
    loaded.load()
    with loaded.session(DEFAULT_SIGNATURE) as session:
        assert session._runtime.get_session_options().enable_cpu_mem_arena is is_on
        assert session.run({"x": np.float32([[2, 4]])})["y"].tolist() == [[3, 4]]


def test_isolation_is_process_by_default_and_workers_start_together(tmp_path):
    meeting = tmp_path / "meeting"
    meeting.mkdir()
    setup = f"""
        os.mkdir(f"{meeting}/{{os.getpid()}}")
        while len(os.listdir("{meeting}")) < 2:
            time.sleep(0.01)
    """
    model = PythonModel(tmp_path, setup=setup)
    with served(model.folder, "execution.instances = 2", isolation=None):
        children = {call["pid"] for call in model.calls()}
        assert len(children - {os.getpid()}) == 2
    assert not any(Path(f"/proc/{pid}").exists() for pid in children)


def test_when_one_worker_fails_to_load_the_others_are_ended(tmp_path):
    first = tmp_path / "first"
    model = PythonModel(tmp_path, setup=f"os.symlink(str(os.getpid()), '{first}')")
    with served(model.folder, "execution.instances = 2", "process", poll_interval_s=0) as m:
        assert "FileExistsError" in m.error
        assert not Path("/proc", first.readlink()).exists()


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ("raise ValueError(f'row {x.min()}')", "the model raised ValueError"),
        ("os.kill(os.getpid(), 9)", "SIGKILL"),
        ("time.sleep(3600)", "ran past its limit of 0.5 s"),
    ],
    ids=["raises", "crashes", "hangs"],
)
def test_only_the_guilty_request_in_fifty_fails(tmp_path, trouble, cause):
    model = PythonModel(tmp_path, f"if x.min() < 0: {trouble}\nreturn {{'y': 2 * x}}")
    requests = [{"x": [[n, -1 if n == 23 else 1]]} for n in range(50)]
    limit = "execution.run_timeout_s = 0.5" if "sleep" in trouble else ""
    # Each halving of a batch that crashes or hangs costs a new process.
    with served(model.folder, when_full(5 if "raise" in trouble else 2) + limit, "process") as m:
        outcomes = m.run_all(requests)
        assert (m.version.restarts() > 0) == ("raise" not in trouble)
        assert metric(m.server, "carpool_batch_size_count") > 10
    guilty = outcomes.pop(23)
    assert guilty.code is StatusCode.INTERNAL
    assert cause in str(guilty)
    assert [out["y"].tolist() for out in outcomes] == [[[2 * n, 2]] for n in range(50) if n != 23]
    assert any(out.metadata.reruns for out in outcomes)
