import gc
import os
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from carpool_batching import Code, SessionError
from support.backends import load, load_error, write_source

X = {"x": np.zeros(1, np.float32)}


def model(folder, returns="{'y': x}", *, top="", members="", run="", y="'float32', (None,)"):
    """Writes a model.py. `top` starts on line 2, and each part is one line or more."""
    lines = [
        "from carpool_batching import TensorSpec",
        top,
        "class Model:",
        "    inputs = {'x': TensorSpec('float32', (None,))}",
        f"    outputs = {{'y': TensorSpec({y})}}",
        "    def run(self, x):",
        *(f"        {line}" for line in run.splitlines()),
        f"        return {returns}",
        *(f"    {line}" for line in members.splitlines()),
    ]
    return write_source(folder / "model.py", "\n".join(lines))


def answer(session):
    return session.run(X)["y"].item()


def test_attrs_reach_the_constructor(tmp_path):
    members = "def __init__(self, a, *, b=[2]): self.sum = a + b.pop()"
    path, attrs = model(tmp_path, "{'y': x + self.sum}", members=members), {"a": 1, "b": [10]}
    assert answer(load(path, attrs={"a": 1})) == 3
    assert [answer(load(path, attrs=attrs)) for _ in range(2)] == [11, 11]


@pytest.mark.parametrize(
    ("parameters", "attrs", "message"),
    [
        ("scale=1", {"scael": 2}, "has 'scael', which Model.__init__ does not take; did you mean"),
        ("scale=1", {"zzz": 2}, "it takes ['scale']"),
        ("scale, **rest", {"zzz": 2}, "needs 'scale'; set it under [attrs]"),
    ],
)
def test_wrong_attrs(tmp_path, parameters, attrs, message):
    path = model(tmp_path, members=f"def __init__(self, {parameters}): pass")
    assert message in load_error(path, attrs=attrs)


@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
def test_a_constructor_may_take_the_device(tmp_path, device):
    members = "def __init__(self, device): self.device = device"
    path = model(tmp_path, "{'y': self.device}", members=members, y="'string', ()")
    assert answer(load(path, device=device)) == device


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"top": "def broken(:"}, "model.py, line 2: SyntaxError"),
        ({"top": "import not_installed"}, "line 2: ModuleNotFoundError: No module named 'not_ins"),
        ({"top": "import helpers"}, "helpers.py, line 1: ZeroDivisionError"),
        ({"top": "raise SystemExit(2)"}, "line 2: SystemExit: 2"),
        ({"top": "open('helpers.py')"}, "start from Path(__file__).parent"),
        ({"y": "'flaot32', ()"}, "line 5: ValueError: unknown dtype 'flaot32'"),
        ({"members": "inputs = ['x']"}, "Model.inputs must be a dict"),
        ({"members": "outputs = {}"}, "Model.outputs must be a dict"),
        ({"members": "inputs = {'x': ('float32', 3)}"}, "not 'x' to ('float32', 3)"),
        ({"members": "del run"}, "needs a method `run`"),
        ({"members": "async def run(self, x): pass"}, "not `async def`"),
        ({"members": "def run(self, text): pass"}, "cannot be called with the inputs ['x']"),
        ({"members": "def __init__(self): raise OSError('a\\nb')"}, "line 8: OSError: a b"),
    ],
)
def test_a_broken_model_says_why_and_leaves_no_modules(tmp_path, parts, message):
    write_source(tmp_path / "helpers.py", "1 / 0")
    assert message in load_error(model(tmp_path, **parts))
    assert not modules_from(tmp_path)


def test_a_file_without_the_class(tmp_path):
    path = write_source(tmp_path / "net.py", "class Net: pass")
    assert "net.py must define `class Model`" in load_error(path)


@pytest.mark.parametrize(
    ("returned", "dtype", "expected"),
    [
        ("np.float64([0.5, np.inf])", "float32", [0.5, np.inf]),
        ("[1, 2]", "float16", [1, 2]),
        ("[1.5]", "bfloat16", [1.5]),
        ("[3.0]", "uint8", [3]),
        ("[0, 1]", "bool", [False, True]),
        ("[]", "int32", []),
        ("np.array(['a', 'é'])", "string", ["a", "é"]),
        ("['é\\0']", "bytes", ["é\0".encode()]),
    ],
)
def test_outputs_are_cast_where_nothing_is_lost(tmp_path, returned, dtype, expected):
    path = model(tmp_path, f"{{'y': {returned}}}", top="import numpy as np", y=f"'{dtype}', [None]")
    y = load(path).run(X)["y"]
    assert (y.dtype.name, y.tolist()) == (
        "object" if dtype in ("string", "bytes") else dtype,
        expected,
    )


@pytest.mark.parametrize(
    ("returns", "dtype", "message"),
    [
        ("x", "float32", "returned ndarray, expected a dict with the keys ['y']"),
        ("{'z': x}", "float32", "returned the outputs ['z'], but declares ['y']"),
        ("{'y': [[1]]}", "float32", "'y' has shape [1, 1], but is declared as [?]"),
        ("{'y': [[1], [1, 2]]}", "float32", "'y' is not float32[?]"),
        ("{'y': None}", "float32", "it holds NoneType"),
        ("{'y': ['1']}", "float32", "it holds str"),
        ("{'y': [1j]}", "float32", "it holds complex128"),
        ("{'y': [1e300]}", "float32", "the float64 value 1e+300"),
        ("{'y': [0.5]}", "int64", "the float64 value 0.5"),
        ("{'y': [-1]}", "uint64", "the int64 value -1"),
        ("{'y': [2]}", "bool", "the int64 value 2"),
        ("{'y': [1]}", "string", "holds int"),
        ("__import__('sys').exit(3)", "float32", "called exit(3)"),
    ],
)
def test_wrong_outputs_are_the_models_fault(tmp_path, returns, dtype, message):
    with pytest.raises(SessionError) as caught:
        load(model(tmp_path, returns, y=f"'{dtype}', [None]")).run(X)
    assert caught.value.code == Code.INTERNAL
    assert message in caught.value.message


def modules_from(folder):
    found = [(name, vars(module)) for name, module in list(sys.modules.items()) if module]
    return [n for n, m in found if str(folder) in f"{m.get('__file__')} {m.get('__path__')}"]


@pytest.mark.parametrize("where", ["top", "run"])
@pytest.mark.parametrize(
    "statement",
    [
        "from helpers import K",
        "import helpers; K = helpers.K",
        "from .helpers import K",
        "import pkg.inner; K = pkg.inner.K",
        "import pkg.inner as inner; K = inner.K",
        "from pkg import inner; K = inner.K",
        "from plain_folder.leaf import K",
        "import importlib; K = importlib.import_module('pkg.inner').K",
        "import pickle; K = pickle.loads(b'cpkg.inner\\nK\\n.')",
        "import joblib, io; K = joblib.load(io.BytesIO(b'chelpers\\nK\\n.'))",
        "import pathlib; K = int(pathlib.Path(__file__).with_name('k.txt').read_text())",
    ],
)
def test_two_versions_do_not_mix(tmp_path, statement, where):
    sessions = []
    for version in (1, 2):
        folder = tmp_path / str(version)
        write_source(folder / "helpers.py", f"K = {version}")
        write_source(folder / "k.txt", str(version))
        write_source(folder / "pkg" / "__init__.py", "")
        write_source(folder / "pkg" / "inner.py", "from helpers import K")
        write_source(folder / "plain_folder" / "leaf.py", "from pkg.inner import K")
        sessions.append(load(model(folder, "{'y': x + K}", **{where: statement})))
    assert [answer(session) for session in sessions * 2] == [1, 2, 1, 2]
    sessions[0].close()
    assert answer(sessions[1]) == 2
    sessions[1].close()
    assert not modules_from(tmp_path)
    assert not {"helpers", "pkg", "pkg.inner", "plain_folder"} & sys.modules.keys()
    assert not list(tmp_path.rglob("__pycache__"))


def test_a_models_own_thread_imports_its_siblings(tmp_path):
    write_source(tmp_path / "helpers.py", "K = 4")
    top = "from concurrent.futures import ThreadPoolExecutor\ndef k():\n import helpers\n"
    run = "with ThreadPoolExecutor() as pool: K = pool.submit(k).result()"
    assert (
        answer(load(model(tmp_path, "{'y': x + K}", top=top + " return helpers.K", run=run))) == 4
    )


def test_a_sibling_hides_an_installed_module_from_the_model_alone(tmp_path):
    write_source(tmp_path / "json.py", "K = 5")
    write_source(tmp_path / "numpy" / "notes.txt", "a folder of data")
    session = load(model(tmp_path, "{'y': numpy.float32([json.K])}", top="import json, numpy"))
    assert answer(session) == 5
    assert not hasattr(sys.modules["json"], "K")


def test_dataclasses_pickle_inside_a_model(tmp_path):
    top = "import dataclasses, pickle\n@dataclasses.dataclass\nclass Box:\n k: 'int'"
    path = model(tmp_path, "{'y': x + pickle.loads(pickle.dumps(Box(6))).k}", top=top)
    assert answer(load(path.rename(tmp_path / "my-model.v2.py"))) == 6


def test_files_that_are_links_into_a_cache(tmp_path):
    blob = model(tmp_path / "blobs", "{'y': x + K}", top="from helpers import K")
    write_source(tmp_path / "snapshot" / "helpers.py", "K = 7")
    (tmp_path / "snapshot" / "model.py").symlink_to(blob)
    assert answer(load(tmp_path / "snapshot" / "model.py")) == 7


def test_a_rewrite_with_the_same_size_and_time_is_read(tmp_path):
    sessions = []
    for k in (1, 2):
        helpers = write_source(tmp_path / "helpers.py", f"K = {k}")
        path = model(tmp_path, f"{{'y': x + K * {k}}}", top="from helpers import K")
        for file in (path, helpers):
            os.utime(file, (0, 0))
        sessions.append(load(path))
    assert [answer(session) for session in sessions] == [1, 4]


def test_closing_calls_close_once_and_frees_the_modules(tmp_path):
    path = model(
        tmp_path,
        top="import numpy; WEIGHTS = numpy.ones(3)",
        members="def __init__(self, tell): self.tell = tell\ndef close(self): self.tell(WEIGHTS)",
    )
    closed = []
    session = load(path, attrs={"tell": lambda weights: closed.append(weakref.ref(weights))})
    session.close()
    session.close()
    gc.collect()
    assert [weights() for weights in closed] == [None]


def test_a_close_that_fails_is_logged(tmp_path, caplog):
    load(model(tmp_path, members="def close(self): 1 / 0")).close()
    assert "ZeroDivisionError" in caplog.text
    assert not modules_from(tmp_path)


@pytest.mark.parametrize("second", ["run", "close"])
def test_the_object_is_never_entered_twice_at_once(tmp_path, second):
    entries, release = threading.Semaphore(0), threading.Event()

    def enter():
        entries.release()
        release.wait()

    members = "def __init__(self, enter): self.close = enter"
    session = load(model(tmp_path, run="self.close()", members=members), attrs={"enter": enter})
    with ThreadPoolExecutor(2) as pool:
        pool.submit(session.run, X)
        entries.acquire()
        pool.submit(session.close if second == "close" else lambda: session.run(X))
        overlapped = entries.acquire(timeout=0.05)
        release.set()
    assert not overlapped
    assert entries.acquire(blocking=False)


def test_a_model_says_that_it_is_stateful(tmp_path):
    assert not load(model(tmp_path)).spec.stateful
    assert load(model(tmp_path, members="stateful = True")).spec.stateful
    assert "must be True or False" in load_error(model(tmp_path, members="stateful = 'no'"))
