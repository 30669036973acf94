"""Models that keep state or stream their replies."""

import contextlib
import http.client
import json
import textwrap

import numpy as np
import onnx
from onnx import TensorProto, helper

STATE = '[sequence.state]\nh = "h_next"\n'

# y is `scale` times the sum of all x so far. A negative x is poison.
SUMMING = """
    import os
    from carpool_server import InvalidInput, TensorSpec

    row = TensorSpec("float32", (None, 1))

    class Model:
        inputs = {"x": row, "h": row}
        outputs = {"y": row, "h_next": row}

        def __init__(self, scale=1, broken=False):
            self.scale, self.broken = scale, broken

        def run(self, x, h):
            if self.broken:
                raise RuntimeError("broken")
            if (x == -777).any():
                raise InvalidInput("poison")
            return {"y": self.scale * (h + x), "h_next": h + x}
"""

OWN_STATE = """
    import os
    from carpool_server import TensorSpec

    class Model:
        inputs = {"x": TensorSpec("float32", (None, 1))}
        outputs = {name: TensorSpec("float32", (None, 1)) for name in ("y", "pid", "kept")}
        sums = {}

        def run(self, x, sequence_id):
            if x == -9:
                os._exit(3)
            self.sums[sequence_id] = y = self.sums.get(sequence_id, 0) + x
            return {"y": y, "pid": [[os.getpid()]], "kept": [[len(self.sums)]]}

        def end_sequence(self, sequence_id):
            self.sums.pop(sequence_id, None)
"""

# It counts to n, and writes how far it got when it is closed. After `fail` replies it raises.
COUNTING = """
    import os, pathlib
    import numpy as np
    from carpool_server import TensorSpec

    one = TensorSpec("int64", (1,), optional=True)

    class Model:
        inputs = {"n": TensorSpec("int64", (1,)), "fail": one, "exit": one, "size": one}
        outputs = {"i": TensorSpec("int64", (1,)), "pad": TensorSpec("uint8", (None,))}

        def __init__(self, notes, first=0):
            self.notes, self.first = pathlib.Path(notes), first

        def run(self, n, fail=(-1,), exit=(-1,), size=(0,)):
            i = 0
            try:
                for i in range(n[0]):
                    if i == fail[0] or self.first < 0:
                        raise RuntimeError("out of order")
                    if i == exit[0]:
                        os._exit(3)
                    yield {"i": [self.first + i], "pad": np.zeros(size[0], np.uint8)}
            finally:
                (self.notes / "part").write_text(str(i))
                (self.notes / "part").rename(self.notes / f"closed{n[0]}")
"""


def python_model(folder, source, settings="", version=1):
    (staged := folder / f".{version}").mkdir(parents=True)
    (staged / "model.py").write_text(textwrap.dedent(source))
    if settings:
        (folder / "carpool.toml").write_text(settings)
    staged.rename(folder / str(version))
    return folder


def summing_onnx(path, start=False):
    """y = h_next = h + x. With `start`, an input that is 1 at the first step adds 100 more."""
    names = ["x", "h", *["START"] * start]
    nodes = [helper.make_node("Add", ["x", "h"], ["sum"])]
    if start:
        nodes += [
            helper.make_node("Constant", [], ["hundred"], value_float=100.0),
            helper.make_node("Mul", ["START", "hundred"], ["bonus"]),
        ]
    nodes += [
        helper.make_node("Sum", ["sum", *["bonus"] * start], ["y"]),
        helper.make_node("Identity", ["y"], ["h_next"]),
    ]
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 1]) for name in each]
        for each in (names, ["y", "h_next"])
    )
    graph = helper.make_graph(nodes, "summing", inputs, outputs)
    path.parent.mkdir(parents=True, exist_ok=True)
    opset = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opset, ir_version=9), path)


def x(value):
    return {"x": np.float32([[value]])}


@contextlib.contextmanager
def post(server, path, body):
    with contextlib.closing(http.client.HTTPConnection(server.http_address, timeout=30)) as link:
        link.request("POST", f"/v2/models/{path}", json.dumps(body))
        with link.getresponse() as response:
            yield response


def events(response):
    return [
        json.loads(each.removeprefix(b"data: ")) for each in response.read().split(b"\n\n")[:-1]
    ]
