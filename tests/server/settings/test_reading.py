import pickle
import re
import runpy
from pathlib import Path

import pytest

from carpool_server.backends import LoadOptions
from carpool_server.settings import (
    ModelSettings,
    ServerSettings,
    SettingsError,
    read_model_settings,
    read_server_settings,
)

ROOT = Path(__file__).parents[3]


@pytest.fixture
def model(tmp_path):
    def read(text, encoding="utf-8"):
        file = tmp_path / "carpool.toml"
        file.write_bytes(text.encode(encoding))
        return read_model_settings("m", ServerSettings(), file=file)

    return read


@pytest.fixture
def server(tmp_path):
    def read(text, **flags):
        (tmp_path / "server.toml").write_text(text)
        return read_server_settings(tmp_path / "server.toml", flags)

    return read


def test_an_empty_file_gives_the_defaults(model):
    settings = model("")
    assert settings == ModelSettings()
    assert (settings.batching.max_batch_size, settings.execution.devices) == (256, ("cpu",))


def test_values_are_read(model, tmp_path):
    settings = model(
        """
        [batching]
        allowed_batch_sizes = [8, 64]
        batch_timeout_ms = 2
        max_batch_bytes = "3 MiB"
        pad = { ids = 0, mask = false, text = "", bias = -inf }
        [execution]
        device = ["cuda:0", "cuda:1"]
        imports = "my_ops"
        [inputs."input.1"]
        max_shape = [-1, 512]
        [warmup]
        samples = ["data/a.npz", "/b.json"]
        """
    )
    batching = settings.batching
    assert (batching.max_batch_size, batching.batch_timeout_ms) == (64, 2)
    assert batching.max_batch_bytes == 3 * 2**20
    assert repr(batching.pad) == "{'ids': 0, 'mask': False, 'text': '', 'bias': -inf}"
    assert settings.execution.devices == ("cuda:0", "cuda:1")
    assert settings.execution.imports == ("my_ops",)
    assert settings.inputs["input.1"].max_shape == (-1, 512)
    assert settings.warmup.samples == (tmp_path / "data/a.npz", Path("/b.json"))
    assert pickle.loads(pickle.dumps(settings)) == settings


def test_a_file_saved_on_windows_reads_the_same(model):
    assert model("[attrs]\r\ncity = 'Köln'\r\n", "utf-8-sig").attrs == {"city": "Köln"}
    with pytest.raises(SettingsError, match="save it as UTF-8"):
        model("[attrs]\r\n", "utf-16")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batching.max_batchsize = 1", "batching.max_batchsize; did you mean batching.max_batch_s"),
        ("batching.max-batch-size = 1", "did you mean batching.max_batch_size?"),
        ("max_batch_size = 1", "unknown key max_batch_size; did you mean batching.max_batch_size?"),
        ("batching.instances = 1", "did you mean execution.instances?"),
        ("[Batching]", "unknown key Batching; did you mean batching?"),
        ("[pad]", "did you mean batching.pad?"),
        ("inputs.x.maxshape = [1]", "did you mean inputs.x.max_shape?"),
        ("warmup.zzz = 1", "unknown key warmup.zzz; the nearest is warmup."),
        ("[inputs.input.1]", 'needs quotes: inputs."input.1"'),
        ("batching.pad.input.1 = 0", "batching.pad.input: expected a number"),
        ('"a\\nb" = 1', 'unknown key "a\\nb"'),
        ("port = 1", "belongs in the --config file"),
        ("batching = 3", "batching: expected a table, got 3"),
        (
            "batching.mode = 'on'",
            "batching.mode: expected 'auto', 'prefer_batch', 'batch', 'map' or 'off', got",
        ),
        ("batching.max_batch_size = true", "max_batch_size: expected a whole number, got True"),
        ("batching.max_batch_size = 0", "max_batch_size: expected greater than or equal to 1"),
        ("batching.batch_timeout_ms = nan", "batching.batch_timeout_ms: expected"),
        ("batching.max_batch_bytes = '1,024 MiB'", 'a size such as "64 MiB"'),
        ("batching.allowed_batch_sizes = [8, 8]", "allowed_batch_sizes: each size must be larger"),
        ("batching.allowed_batch_sizes = [8, 'x']", "allowed_batch_sizes[1]: expected a whole"),
        ("batching = {allowed_batch_sizes = [8], max_batch_size = 9}", "end at max_batch_size (9)"),
        ("execution.device = 'gpu'", 'execution.device: expected "cpu", "cuda"'),
        ("execution.device = []", "execution.device: expected"),
        ("execution.device = ['cuda', 'cuda']", "listed twice"),
        ("execution.pool = 'big'", "execution.pool: there is no pool 'big'"),
        ("execution.run_timeout_s = 0", "run_timeout_s: expected greater than 0"),
        ("inputs.x.dtype = 'float'", "inputs.x.dtype: expected one of bool"),
        ("inputs.x = {shape = [-1, 4], max_shape = [8]}", "inputs.x: max_shape needs one entry"),
        ("versions = {latest = 2, all = true}", "versions: give only one of latest and all"),
        ("versions.specific = []", "versions.specific: expected a list that is not empty"),
        ("versions.labels.2 = 1", "versions.labels.2: a label cannot be a number"),
        ("versions.labels.'a/b' = 1", 'versions.labels."a/b": a name is'),
        ("warmup.samples = ['a.pkl']", "warmup.samples[0]: expected a .npz, .npy, .json, "),
        ("[batching\n", "is not valid TOML"),
        pytest.param("a = " + "[" * 5000, "nested", id="deep"),
        pytest.param("#" * 2**22 + "\n", "at most 4 MiB", id="large"),
    ],
)
def test_a_fault_is_one_line_with_the_file_and_key(model, tmp_path, text, message):
    with pytest.raises(SettingsError, match=re.escape(message)) as caught:
        model(text)
    assert str(caught.value).startswith(f"{tmp_path / 'carpool.toml'}: ")
    assert "\n" not in str(caught.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SettingsError, match=r"none\.toml: cannot be read: No such file"):
        read_server_settings(tmp_path / "none.toml")


def test_flags_that_were_given_override_the_config_file(server):
    settings = server("host = '::'\nport = 1\npools.big.threads = 2", port=0, host=None)
    assert (settings.host, settings.port, settings.http_port) == ("::", 0, 8501)
    assert settings.pools["big"].threads == 2


def test_paths_start_at_the_config_file(server, tmp_path):
    settings = server(
        """
        cache_dir = "cache"
        models.a = { path = "a.onnx", warmup.samples = "a.npy" }
        models.b.path = "s3://bucket/b"
        """
    )
    assert settings.cache_dir == tmp_path / "cache"
    assert settings.models["a"].path == str(tmp_path / "a.onnx")
    assert settings.models["b"].path == "s3://bucket/b"
    assert read_model_settings("a", settings).warmup.samples == (tmp_path / "a.npy",)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("http-port = 1", "did you mean http_port?"),
        ("[batching]", "did you mean models.NAME.batching?"),
        ("models.m.max_batch_size = 1", "did you mean models.m.batching.max_batch_size?"),
        ("[pools.big]\nport = 1", "unknown key pools.big.port; did you mean port?"),
        ("[models.resnet18.a1_in1k]", 'needs quotes: models."resnet18.a1_in1k"'),
        ("[models.'a b']", 'models."a b": a name is'),
        ("[[models]]", "models: expected a table"),
        ("models.m.execution.pool = 'big'", "models.m.execution.pool: there is no pool 'big'"),
        ("port = 70000", "port: expected less than or equal to 65535, got 70000"),
        ("max_request_bytes = '2 GiB'", "max_request_bytes: expected less than"),
    ],
)
def test_a_fault_in_the_config_file(server, text, message):
    with pytest.raises(SettingsError, match=r"server\.toml: .*" + re.escape(message)):
        server(text)


def test_the_reference_page_is_current_and_its_examples_are_valid(model, server):
    script = ROOT / "scripts" / "generate_settings_reference.py"
    page = (ROOT / "docs" / "reference" / "settings.md").read_text()
    assert page == runpy.run_path(script)["page"]()
    of_model, of_server = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    assert model(of_model).versions.labels == {"stable": 3}
    assert server(of_server).models["minilm"].execution.pool == "big"


def test_the_defaults_for_loading_are_those_of_the_backends(model):
    execution, options = model("").execution, LoadOptions()
    for key in ("device", "memory_arena", "tags"):
        assert getattr(execution, key) == getattr(options, key)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *((f'"{text}"', 8 * 2**30) for text in ("8 GiB", "8Gi", "8gib", " 8\xa0GiB ", "8.0 GiB")),
        ('"1.5 GB"', 1_500_000_000),
        ('"1 TiB"', 2**40),
        *((text, "a size such as") for text in ("8", '"8"', '"8G"', '"1.024 MB"', '"1,5 GB"')),
        ('\xa0"8 GiB"', "no-break space"),
        ("“8 GiB”", "left double quotation mark"),
    ],
)
def test_a_budget_as_people_type_it(tmp_path, typed, meant):
    (file := tmp_path / "server.toml").write_text(f"port = 1\nmemory_budget ={typed}")
    if isinstance(meant, int):
        assert read_server_settings(file).memory_budget == meant
    else:
        with pytest.raises(SettingsError, match=meant):
            read_server_settings(file)
