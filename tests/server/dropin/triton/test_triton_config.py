import numpy as np
import pytest
from onnx.helper import make_node
from tritonclient import grpc as triton

from carpool_server.dropin.triton.config import translate_config
from carpool_server.dropin.triton.reader import TRITON_READER
from carpool_server.models.discovery.found import Scan
from carpool_server.models.discovery.model_file import with_chosen_files
from carpool_server.models.discovery.references import references
from carpool_server.models.discovery.scanner import Scanner
from carpool_server.models.discovery.tree import LocalTree
from carpool_server.settings import ServerSettings, SettingsError, read_model_settings
from support.folders import summary, write
from support.kserve import Triton
from support.lifecycle import driven
from support.loading import PythonModel, served
from support.models import half_plus_two, identity, save_graph, tensor

TENSORS = """
input [{ name: "x" data_type: TYPE_FP32 dims: [ 16 ] }]
output [{ name: "y" data_type: TYPE_FP32 dims: [ 16 ] }]
"""


@pytest.fixture
def read(tmp_path):
    def read(text, toml=""):
        (tmp_path / "config.pbtxt").write_bytes(text if isinstance(text, bytes) else text.encode())
        (tmp_path / "carpool.toml").write_text(toml)
        layer = translate_config(tmp_path / "config.pbtxt", "m")
        file = tmp_path / "carpool.toml"
        return read_model_settings("m", ServerSettings(), translated=layer, file=file)

    return read


@pytest.mark.parametrize(
    ("text", "mode", "most", "shape"),
    [
        (TENSORS + "max_batch_size: 8 dynamic_batching {}", "prefer_batch", 8, (-1, 16)),
        (TENSORS + "max_batch_size: 8", "off", 8, (-1, 16)),
        (TENSORS + "max_batch_size: 0 dynamic_batching {}", "off", 256, (16,)),
        (TENSORS, "off", 256, (16,)),
        ('input { name: "x" dims: 16 } max_batch_size: 0', "off", 256, (16,)),
        ('input { name: "x" dims: 16 } max_batch_size: 8', "auto", 8, (-1, 16)),
        ('input { name: "x" dims: 16 } dynamic_batching {}', "auto", 256, None),
    ],
)
def test_batch_size_and_dims(read, text, mode, most, shape):
    settings = read(text)
    assert (settings.batching.mode, settings.batching.max_batch_size) == (mode, most)
    assert settings.inputs["x"].shape == shape


def test_dynamic_batching(read):
    assert read("max_batch_size: 8 dynamic_batching {}").batching.batch_timeout_ms is None
    batching = read("""
        max_batch_size: 8
        dynamic_batching {
          preferred_batch_size: [ 4, 8 ]
          max_queue_delay_microseconds: 100
          default_queue_policy { max_queue_size: 10 }
        }""").batching
    assert (batching.batch_timeout_ms, batching.max_queued_rows) == (0.1, 80)
    assert batching.allowed_batch_sizes == ()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("BOOL", "bool"), ("UINT8", "uint8"), ("FP16", "float16"), ("BF16", "bfloat16")],
)
def test_data_types(read, name, dtype):
    assert read(f'input {{ name: "x" data_type: TYPE_{name} }}').inputs["x"].dtype == dtype


@pytest.mark.parametrize(
    ("groups", "devices", "instances"),
    [
        ("{ count: 2 kind: KIND_CPU }", ("cpu",), 2),
        ("{ count: 3 }", ("cpu",), 3),
        ("{ kind: KIND_GPU }", ("cuda:0",), None),
        ("{ count: 2 kind: KIND_GPU gpus: [ 0, 1 ] }", ("cuda:0", "cuda:1"), 2),
        ("{ count: 1 kind: KIND_CPU }, { count: 2 kind: KIND_CPU }", ("cpu",), 3),
        ("{ count: 1 kind: KIND_CPU }, { kind: KIND_GPU passive: true }", ("cpu",), 1),
    ],
)
def test_instance_groups(read, groups, devices, instances):
    execution = read(f"instance_group [ {groups} ]").execution
    assert (execution.devices, execution.instances) == (devices, instances)


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("latest { num_versions: 2 }", {"latest": 2}),
        ("all {}", {"all": True}),
        ("specific { versions: [ 1, 3 ] }", {"specific": (1, 3)}),
    ],
)
def test_version_policy(read, policy, expected):
    versions = read(f"version_policy: {{ {policy} }}").versions
    assert versions.model_dump(exclude_unset=True) == expected


def parameter(key, value):
    return f'parameters {{ key: "{key}" value: {{ string_value: "{value}" }} }}\n'


def test_parameters(read, caplog):
    given = {"TF_NUM_INTRA_THREADS": 3, "TF_GRAPH_TAG": "gpu", "TF_SIGNATURE_DEF": "embed"}
    execution = read("".join(parameter(*each) for each in given.items())).execution
    assert (execution.intra_op_threads, execution.tags, execution.signature) == (
        3,
        ("gpu",),
        "embed",
    )
    assert not caplog.records


def test_carpool_toml_overrides_it(read):
    text = 'max_batch_size: 8 output { name: "y" dims: 1 reshape {} } dynamic_batching {}'
    settings = read(text, 'batching.mode = "auto"\noutputs.y.shape = [-1, 5]')
    assert (settings.batching.mode, settings.batching.max_batch_size) == ("auto", 8)
    assert (settings.outputs["y"].shape, settings.outputs["y"].reshape) == ((-1, 5), None)


def test_each_ignored_field_gets_one_warning(read, caplog):
    read(f"""
        name: "other"
        max_batch_size: 8
        input [{{ name: "a" format: FORMAT_NCHW }}, {{ name: "b" format: FORMAT_NHWC }}]
        dynamic_batching {{ preferred_batch_size: [ 2, 4 ] preserve_ordering: false }}
        optimization {{ cuda {{ graphs: true busy_wait_events: true }} }}
        response_cache {{ enable: false }}
        instance_group [{{ count: 1 gpus: 0 }}, {{ count: 2 gpus: 1 }}]
        {parameter("session.a.b.c", 1)}
    """)
    assert sorted(record.getMessage().split("'")[1] for record in caplog.records) == [
        *("dynamic_batching.preferred_batch_size", "instance_group.count", "name"),
        *("optimization.cuda", "parameters.session.a.b.c"),
    ]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("sequence_batching { iterative_sequence: true }", "iterative_sequence"),
        ("model_transaction_policy { decoupled: true }", "decoupled"),
        ('platform: "tensorrt_plan"', "tensorrt_plan"),
        ('backend: "pytorch" runtime: "model.py"', "written in Python"),
        ('backend: "vllm"', "vllm"),
        ('backend: "ONNX"', 'write backend: "onnxruntime"'),
        ('platform: "torchscript"', 'write backend: "pytorch"'),
        ('input { name: "x" allow_ragged_batch: true }', "allow_ragged_batch"),
        ('batch_input { target_name: "n" }', "batch_input"),
        ('output { name: "x" is_shape_tensor: true }', "is_shape_tensor"),
        ('model_repository_agents { agents { name: "checksum" } }', "agents"),
        ('model_operations { op_library_filename: "ops.so" }', "model_operations"),
    ],
)
def test_what_would_change_answers_refuses_the_model_by_name(read, text, named):
    with pytest.raises(SettingsError, match=f"model 'm' cannot be served: .*{named}"):
        read(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\nmax_batch_sise: 8", '2:1 .* no field named "max_batch_sise"'),
        ("max_batch_size: 8 max_batch_size: 9", "multiple"),
        ("max_batch_size: -1", "at least 0"),
        ("input {", "not a valid Triton configuration"),
        ('input [{ name: "x" }, { name: "x" }]', "a name of its own"),
        ('input { name: "x" data_type: 99 }', "no data_type 99"),
        ('input { name: "x" dims: 2 reshape { shape: 3 } }', "as many elements"),
        ('output { name: "y" label_filename: "gone.txt" }', "gone.txt: cannot be read"),
        ('output { name: "y" label_filename: "a\\0" }', "null"),
        ('default_model_filename: "../../other/1/model.py"', "name of a file"),
        ("instance_group { count: -1 }", "instances"),
        ('name: "\\xff"', "not a valid Triton configuration"),
        (parameter("intra_op_thread_count", "many"), "a number of threads"),
        ("name: 'm'".encode("utf-16"), "save it as UTF-8"),
        ("#" * 5_000_000, "at most 4 MiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_faulty_file_names_its_cause(read, text, cause):
    with pytest.raises(SettingsError, match=cause):
        read(text)


def test_a_file_as_windows_saves_it(read):
    text = f"# Größe\nmax_batch_size: 8{TENSORS}"
    assert read(text.replace("\n", "\r\n").encode("utf-8-sig")) == read(text)


CLASSIFIER = """
name: "m"
platform: "onnxruntime_onnx"
max_batch_size: 2
default_model_filename: "best.onnx"
input [ { name: "x", data_type: TYPE_FP32, dims: [ 1 ], reshape: { shape: [ ] } } ]
output [
  {
    name: "scores"
    data_type: TYPE_FP32
    dims: [ 2 ]
    reshape { shape: [ 2, 1 ] }
    label_filename: "labels.txt"
  }
]
dynamic_batching { max_queue_delay_microseconds: 60000000 }
model_warmup [
  {
    name: "real"
    batch_size: 2
    inputs { key: "x" value { data_type: TYPE_FP32 dims: 1 input_data_file: "one" } }
  }
]
"""


@pytest.fixture
def classifier(tmp_path):
    """scores = [x, -x], beside an output without rows and a model that is not the one meant."""
    folder = tmp_path / "m"
    save_graph(
        folder / "1" / "best.onnx",
        [
            make_node("Unsqueeze", ["x", "axes"], ["column"]),
            make_node("Mul", ["column", "signs"], ["scores"]),
            make_node("ReduceSum", ["x"], ["loss"], keepdims=0),
        ],
        [tensor("x", "float32", (None,))],
        [tensor("scores", "float32", (None, 2, 1)), tensor("loss", "float32", ())],
        {"axes": [1, 2], "signs": np.float32([[1], [-1]])},
    )
    half_plus_two(folder / "1" / "model.onnx")
    (folder / "warmup").mkdir()
    np.float32([3]).tofile(folder / "warmup" / "one")
    (folder / "labels.txt").write_bytes(b"plus\r\nminus\r\n")
    (folder / "config.pbtxt").write_text(CLASSIFIER)
    return folder


def test_a_triton_repository_serves_its_clients(classifier):
    with served(classifier) as m, triton.InferenceServerClient(m.server.grpc_address) as client:
        outcomes = m.run_all([{"x": [[1]]}, {"x": [[2]]}])
        assert [{n: x.tolist() for n, x in out.items()} for out in outcomes] == [
            {"scores": [[1, -1]]},
            {"scores": [[2, -2]]},
        ]
        assert outcomes[0].metadata.batch_size == 2
        x = triton.InferInput("x", [2, 1], "FP32").set_data_from_numpy(np.float32([[5], [-7]]))
        top = client.infer("m", [x], outputs=[triton.InferRequestedOutput("scores", class_count=1)])
        assert [row[0].split(b":")[2] for row in top.as_numpy("scores")] == [b"plus", b"minus"]


def test_a_warmup_sample_that_does_not_fit_fails_the_load(classifier):
    (classifier / "warmup" / "one").write_bytes(b"")
    with served(classifier) as m:
        assert "has 0 values, which do not fill [1]" in m.error


def test_the_files_that_it_names_are_fetched_with_it(classifier):
    assert references(classifier / "config.pbtxt", TRITON_READER) == {"labels.txt", "warmup/one"}


def test_a_change_to_the_named_file_is_noticed_among_others(tmp_path):
    for name, scale in (("a", 1), ("b", 2)):
        half_plus_two(tmp_path / "m" / "1" / f"{name}.onnx", scale=scale)
    (tmp_path / "m" / "config.pbtxt").write_text('default_model_filename: "b.onnx"')
    with driven(tmp_path) as server:
        assert server.answer("m") == 2
        half_plus_two(tmp_path / "m" / "1" / "b.onnx", scale=3)
        server.poll()
        assert server.answer("m") == 3


@pytest.mark.parametrize(
    "line", ['backend: "onnxruntime"', 'backend: "ONNXRuntime"', 'platform: "OnnxRuntime_ONNX"']
)
@pytest.mark.parametrize("onnx", ["model.onnx", "net.onnx", "model.onnx/model.onnx"])
def test_the_backend_picks_the_file(tmp_path, line, onnx):
    half_plus_two(tmp_path / "m" / "1" / onnx, scale=3)
    write(tmp_path, "m/1/model.py", "m/1/model.pt", "m/1/saved_model.pb")
    write(tmp_path, "m/config.pbtxt", content=line)
    with driven(tmp_path) as server:
        assert server.answer("m") == 3


@pytest.mark.parametrize(
    ("backend", "chosen"),
    [("onnxruntime", "EMPTY"), ("PyTorch", "model.pt"), ("tensorflow", "model.savedmodel")],
)
def test_no_other_format_stands_in_for_the_backends(tmp_path, read, backend, chosen):
    write(tmp_path, "m/1/model.py", "m/1/model.pt", "m/1/model.savedmodel/saved_model.pb")
    model = Scanner(tmp_path / "m").scan().models["m"]
    model = with_chosen_files(model, read(f'backend: "{backend}"').execution, LocalTree())
    assert summary(Scan({"m": model})) == {"m": {1: chosen}}


@pytest.mark.parametrize("end", ["\r", "\r\r\n"])
def test_a_comment_ends_with_its_line(read, end):
    settings = read(f"# mine{end}max_batch_size: 8{end}", f"# mine{end}attrs.a = 1{end}")
    assert (settings.batching.max_batch_size, settings.attrs) == (8, {"a": 1})


def scaled(folder, config):
    """y = x * k and total = sum(y), where k and total are scalars."""
    save_graph(
        folder / "1" / "model.onnx",
        [make_node("Mul", ["x", "k"], ["y"]), make_node("ReduceSum", ["y"], ["total"], keepdims=0)],
        [tensor("x", "float32", (None,)), tensor("k", "float32", ())],
        [tensor("y", "float32", (None,)), tensor("total", "float32", ())],
    )
    return write(folder, "config.pbtxt", content=config)


def fp32(side, name, dims, more=""):
    return f'{side} {{ name: "{name}" data_type: TYPE_FP32 dims: {dims} {more} }}\n'


@pytest.mark.parametrize("kind", ["grpc", "http"])
def test_a_scalar_is_declared_as_one_element(tmp_path, kind):
    config = fp32("input", "x", [-1]) + fp32("input", "k", [1]) + fp32("output", "total", [1])
    with served(scaled(tmp_path, config)) as m, Triton(m.server, kind) as client:
        result = client.run("m", {"x": np.float32([1, 2]), "k": np.float32([3])})
        assert result.as_numpy("total").tolist() == [9]


@pytest.mark.parametrize("kind", ["grpc", "http"])
def test_with_no_config_one_dimension_may_come_as_a_column(tmp_path, kind):
    with served(scaled(tmp_path, "")) as m, Triton(m.server, kind) as client:
        for x, y in [([[1], [2]], [[3], [6]]), ([1, 2], [3, 6]), ([[4]], [[12]]), ([4], [12])] * 2:
            result = client.run("m", {"x": np.float32(x), "k": np.float32([3])})
            assert result.as_numpy("y").tolist() == y
        with pytest.raises(triton.InferenceServerException, match="has shape"):
            client.run("m", {"x": np.float32([[1, 2]]), "k": np.float32([3])})


@pytest.mark.parametrize("kind", ["grpc", "http"])
@pytest.mark.parametrize(("most", "dims", "top"), [(0, [-1, 4], (1,)), (8, [4], (2, 1))])
def test_the_config_is_reported_as_it_was_written(tmp_path, kind, most, dims, top):
    identity(tmp_path / "1" / "model.onnx", "float32", (None, 4))
    config = fp32("input", "x", dims, "format: FORMAT_NHWC") + parameter("mean", 0.5)
    config += fp32("output", "y", dims, 'label_filename: "labels.txt"') + f"max_batch_size: {most}"
    write(tmp_path, "config.pbtxt", content=config)
    write(tmp_path, "labels.txt", content="a\nb\nc\nd")
    with served(tmp_path) as m, Triton(m.server, kind) as client:
        told = client.ask("get_model_config", "m")
        told = told.get("config", told)
        [x], [y] = told["input"], told["output"]
        assert (told.get("max_batch_size", 0), [*map(int, x["dims"])]) == (most, dims)
        assert (x["format"], y["label_filename"]) == ("FORMAT_NHWC", "labels.txt")
        assert told["parameters"] == {"mean": {"string_value": "0.5"}}
        feeds, wanted = {"x": np.ones((2, 4), np.float32)}, client.outputs("y", class_count=1)
        assert client.run("m", feeds, outputs=wanted).as_numpy("y").shape == top


@pytest.mark.parametrize(
    ("head", "shape", "dims", "rows", "fed"),
    [
        ("", (None, 2), [2], 2, [[[1, 2], [1, 2]]]),
        ("", (None,), [1], 2, [[1, 1]]),
        ("", (2,), [2], 1, [[1, 2]]),
        ("max_batch_size: 4", (None, 2), [2], 2, [[[1, 2], [1, 2]]]),
        ("max_batch_size: 0", (None, 2), [1, 2], 1, [[[1, 2]]]),
        ("max_batch_size: 4", (None, 2), [7], 0, []),
    ],
)
def test_warmup_feeds_what_triton_would(tmp_path, head, shape, dims, rows, fed):
    model = PythonModel(tmp_path, x=("float32", shape), y=("float32", shape))
    (model.folder / "warmup").mkdir()
    (model.folder / "warmup" / "x").write_bytes(np.float32([1, 2, 3, 4, 5]).tobytes() + b"\n")
    given = f'key: "x" value {{ data_type: TYPE_FP32 dims: {dims} input_data_file: "x" }}'
    config = f"{head} model_warmup {{ batch_size: {rows} inputs {{ {given} }} }}"
    with served(write(model.folder, "config.pbtxt", content=config), "batching.mode = 'off'") as m:
        assert not m.error
        assert [call["x"] for call in model.calls()] == fed


def test_an_output_of_the_examples_size_names_the_line_that_frees_it(tmp_path):
    """As in a LightGBM export, whose label is int64[1]."""
    save_graph(
        tmp_path / "model.onnx",
        [make_node("ArgMax", ["x"], ["label"], axis=1, keepdims=0)],
        [tensor("x", "float32", (None, 3))],
        [tensor("label", "int64", (1,))],
    )
    with served(tmp_path) as m:
        line = m.signature.note.partition(" put ")[2].removesuffix(" in carpool.toml.")
    assert line == "outputs.label.shape = [-1]"
    with served(tmp_path, line) as m:
        assert m.signature.mode == "batch"
