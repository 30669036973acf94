"""From flags and files to settings. Nothing here opens a port."""

import contextlib
import math
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool_server.cli.serve import running
from carpool_server.dropin.tf_serving import files
from carpool_server.dropin.tf_serving.batching import read_batching
from carpool_server.dropin.tf_serving.flags import Flags, parse_channel_arguments, parse_flags
from carpool_server.settings import SettingsError
from support.command_line import carpool
from support.tf_serving import published, set_up

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
BASE = "--model_base_path=/models/m"
CONFIG = """
# Two models.
model_config_list {
  config { name: "a" base_path: "/models/a" model_platform: "tensorflow" }
  config: {
    name: 'b', base_path: 's3://bucket/b', model_platform: 'tensorflow',
    model_version_policy { specific { versions: 1 versions: 2 } }
    version_labels { key: 'stable' value: 1 }
  }
}
"""


def written(folder, text):
    (file := folder / "file").write_bytes(text if isinstance(text, bytes) else text.encode())
    return file


def test_flag_syntax():
    flags, warnings = parse_flags(
        [
            *("--port=1", "--port=2", "--enable_batching", "--enable_model_warmup=FALSE"),
            *("--version=1", "--model_name=a=b", "--model_base_path="),
        ]
    )
    expected = {"enable_batching": True, "enable_model_warmup": False, "version": True}
    assert (flags, warnings) == (Flags(port=2, model_name="a=b", **expected), [])


def test_what_has_no_effect_gets_one_warning():
    arguments = ["--grpc_max_threads=1", "--grpc_max_threads=2", "--enable_profiler", "--port", "1"]
    flags, (meaningless, unknown) = parse_flags(arguments)
    assert flags == Flags()
    assert meaningless.endswith("ignored: --grpc_max_threads, --enable_profiler")
    assert unknown == "Ignoring '--port', '1'; a flag is written --name=value, with no space"


def test_tf_servings_defaults(monkeypatch):
    started = []
    monkeypatch.setattr(running, "run_until_signalled", started.append)
    assert carpool("tf-serving", BASE).exit_code == 0
    assert (started[0].settings.host, started[0].settings.port) == ("0.0.0.0", 8500)
    setup = set_up(BASE)
    assert setup.settings.models["default"].path == "/models/m"
    assert setup.model_flags["batching"]["mode"] == "off"
    assert (setup.listening.http_port, setup.metrics_path, setup.reload_roots) == (False, None, [])
    assert setup.rest_timeout_s == 30
    assert set_up(BASE, "--rest_api_timeout_in_ms=0").rest_timeout_s == math.inf


@pytest.mark.parametrize(
    ("arguments", "grpc", "rest"),
    [
        ("--rest_api_port=8501", True, True),
        ("--rest_api_port=0", True, False),
        ("--port=9000 --rest_api_port=9000", True, False),
        ("--port=0", True, False),
        ("--port=0 --rest_api_port=0", True, True),
        ("--port=0 --rest_api_port=0 --grpc_socket_path=/s", False, False),
        ("--grpc_socket_path=/s", True, False),
    ],
)
def test_which_ports_open(arguments, grpc, rest):
    listening = set_up(BASE, *arguments.split()).listening
    assert (listening.grpc_port, listening.http_port) == (grpc, rest)


@pytest.mark.parametrize(
    ("arguments", "threads", "intra"),
    [
        ("", None, None),
        ("--tensorflow_session_parallelism=3", 3, 3),
        ("--tensorflow_intra_op_parallelism=4 --tensorflow_inter_op_parallelism=2", 2, 4),
        ("--tensorflow_inter_op_parallelism=-1", None, None),
    ],
)
def test_thread_flags(arguments, threads, intra):
    pool = set_up(BASE, *arguments.split()).settings.pools["default"]
    assert (pool.threads, pool.intra_op_threads) == (threads, intra)


@pytest.mark.parametrize(("given", "limit"), [(1000, 1000), (-1, 2**31 - 1)])
def test_channel_arguments(given, limit):
    arguments = f"grpc.max_receive_message_length={given},a=1,b=c"
    setup = set_up(BASE, f"--grpc_channel_arguments={arguments}")
    assert setup.settings.max_request_bytes == limit
    assert setup.listening.grpc_options == {"a": 1, "b": "c"}


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("--model_base_path=", "either --model_base_path or --model_config_file"),
        ("--port=abc", "--port: expected a whole number"),
        ("--port=70000", "port: expected less than or equal to 65535"),
        ("--enable_batching=yes", "expected true or false"),
        ("--batching_parameters_file=f", "needs --enable_batching"),
        ("--use_alts_credentials", "not supported"),
        ("--model_name=a/b", "a name is up to"),
        ("--model_config_file=/no/such/file", "cannot be read"),
        ("--config=/no/such/file", "cannot be read"),
        ("--saved_model_tags=", "tags"),
        ("--grpc_channel_arguments=a", "expected key=value"),
        ("--grpc_channel_arguments=a=99999999999", "32 bits"),
        (
            "--tensorflow_session_parallelism=1 --tensorflow_intra_op_parallelism=1 "
            "--tensorflow_inter_op_parallelism=1",
            "give either",
        ),
    ],
)
def test_a_mistake_is_one_line_and_exit_code_255(monkeypatch, argument, words):
    monkeypatch.setattr(running, "run_until_signalled", pytest.fail)
    result = carpool("tf-serving", BASE, *argument.split())
    assert result.exit_code == 255
    (line,) = result.stderr.splitlines()
    assert words in line


def test_flags_override_carpools_settings_key_by_key(tmp_path, monkeypatch):
    config = written(
        tmp_path,
        'host = "::1"\nmax_request_bytes = 1000\nlog_level = "error"\n'
        "pools.default = {threads = 5, intra_op_threads = 6}\npools.big.threads = 2",
    )
    started = []
    monkeypatch.setattr(running, "run_until_signalled", started.append)
    flags = ["--tensorflow_intra_op_parallelism=3", "--log-level=debug"]
    carpool("tf-serving", BASE, f"--config={config}", *flags)
    got = started[0].settings
    assert (got.host, got.max_request_bytes, got.log_level) == ("::1", 1000, "debug")
    threads = {name: (pool.threads, pool.intra_op_threads) for name, pool in got.pools.items()}
    assert threads == {"default": (5, 3), "big": (2, None)}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("http_port = 1", "http_port: .* --rest_api_port"),
        ('models.m.path = "/m"', "models.m.path: .* --model_base_path"),
        ("models.m.versions.all = true", "models.m.versions: .* --model_config_file"),
    ],
)
def test_a_setting_that_tf_serving_has_a_flag_for(tmp_path, text, words):
    with pytest.raises(SettingsError, match=words):
        set_up(BASE, config=written(tmp_path, text))


def test_version():
    result = carpool("tf-serving", "--version")
    assert (result.exit_code, result.stdout[:23]) == (0, "TensorFlow ModelServer:")


@pytest.mark.parametrize("text", [CONFIG, "\ufeff" + CONFIG.replace("\n", "\r\n")])
def test_the_config_file_overrides_name_and_path(tmp_path, text):
    models = set_up(BASE, f"--model_config_file={written(tmp_path, text)}").settings.models
    assert {name: m.path for name, m in models.items()} == {"a": "/models/a", "b": "s3://bucket/b"}
    assert (models["b"].versions.specific, models["b"].versions.labels) == ((1, 2), {"stable": 1})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("improper", "Error parsing text-format tensorflow.serving.ModelServerConfig: 1:1"),
        ("", "no model_config_list"),
        (CONFIG.encode("utf-16"), "save it as UTF-8"),
        ("#" * (2**22 + 1), "at most 4 MiB"),
    ],
    ids=["syntax", "empty", "utf-16", "large"],
)
def test_a_config_file_that_cannot_be_used(tmp_path, text, words):
    with pytest.raises(SettingsError, match=words):
        files.read_model_config(written(tmp_path, text))


SPLIT = "enable_large_batch_splitting {value: true} max_execution_batch_size {value: 4} "
EIGHT = "max_batch_size {value: 8} "


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", (1000, [], 0, 10_000)),
        (
            EIGHT + "batch_timeout_micros {value: 1500} allowed_batch_sizes: [2, 8]",
            (8, [2, 8], 1.5, 80),
        ),
        (EIGHT + SPLIT + "allowed_batch_sizes: [2, 6, 8]", (4, [2, 4], 0, 40)),
        (EIGHT + SPLIT + "allowed_batch_sizes: [2, 4]", (4, [2, 4], 0, 40)),
        (EIGHT + "max_execution_batch_size {value: 4} max_enqueued_batches {}", (8, [], 0, 8)),
        ("max_enqueued_batches {value: 1000000000}", (1000, [], 0, 2**31 - 1)),
    ],
)
def test_batching_parameters(tmp_path, text, expected):
    table, _ = read_batching(written(tmp_path, text))
    keys = ("max_batch_size", "allowed_batch_sizes", "batch_timeout_ms", "max_queued_rows")
    assert tuple(table[key] for key in keys) == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("max_batch_size {value: 0}", "max_batch_size must be at least 1"),
        ("batch_timeout_micros {value: -1}", "must be at least 0"),
        ("num_batch_threads {}", "must be at least 1"),
        ("max_batch_size: 8", "Error parsing text-format"),
        (EIGHT + "allowed_batch_sizes: [2, 4]", "must equal max_batch_size, 8"),
        (EIGHT + "allowed_batch_sizes: [4, 2, 8]", "larger than the one before"),
        (EIGHT + "allowed_batch_sizes: [16, 8]", "larger than the one before"),
        ("max_batch_size {value: 2} " + SPLIT, "larger than max_batch_size"),
    ],
)
def test_batching_parameters_that_cannot_be_used(tmp_path, text, words):
    with pytest.raises(SettingsError, match=words):
        read_batching(written(tmp_path, text))


def test_padding_is_asked_for(tmp_path):
    table, _ = read_batching(written(tmp_path, "pad_variable_length_inputs: true"))
    assert table["pad_all"]


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ("enable: true", "/monitoring/prometheus/metrics"),
        ('enable: true path: "/m"', "/m"),
        ('path: "/m"', None),
    ],
)
def test_monitoring_config(tmp_path, fields, path):
    assert files.read_metrics_path(written(tmp_path, f"prometheus_config {{{fields}}}")) == path


PEM = r'"-----BEGIN X-----\nSECRET\n-----END X-----\n"'


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f'server_key: "key.pem" server_cert: {PEM}', "server_key must be the text of a PEM"),
        (f"server_key: {PEM} server_cert: {PEM} client_verify: true", "custom_ca must be"),
        (f"\nserver_key: {PEM[:-1]}", "SSLConfig: at line 2"),
    ],
)
def test_an_ssl_config_that_cannot_be_used_is_never_quoted(tmp_path, text, words):
    with pytest.raises(SettingsError, match=words) as raised:
        files.read_tls(written(tmp_path, text))
    assert "SECRET" not in str(raised.value)


def test_tf_servings_own_files():
    setup = set_up(
        BASE,
        "--enable_batching",
        f"--batching_parameters_file={published('batching_config.txt')}",
        f"--monitoring_config_file={published('monitoring_config.txt')}",
    )
    assert setup.model_flags["batching"]["max_batch_size"] == 128
    assert setup.settings.pools["default"].threads == 8
    assert setup.metrics_path == "/monitoring/prometheus/metrics"


NAMES = st.sampled_from([name for name in vars(Flags()) if not name.endswith("_file")])
VALUES = st.text(st.characters(exclude_characters="\0"), max_size=4) | st.integers().map(str)


@seeded
@given(st.lists(st.builds("--{}={}".format, NAMES, VALUES) | VALUES, max_size=3))
def test_any_flags(arguments):
    with contextlib.suppress(SettingsError):
        assert set_up(BASE, *arguments).settings.models


@seeded
@given(st.text("ab=,1- ", max_size=12))
def test_any_channel_arguments(text):
    with contextlib.suppress(SettingsError):
        assert all(parse_channel_arguments(text))


@pytest.mark.parametrize(
    ("read", "text"),
    [
        (files.read_model_config, CONFIG),
        (read_batching, EIGHT + SPLIT + "allowed_batch_sizes: [2, 8]"),
        (files.read_metrics_path, 'prometheus_config {enable: true path: "/m"}'),
        (files.read_tls, f"server_key: {PEM} server_cert: {PEM}"),
    ],
    ids=["models", "batching", "monitoring", "ssl"],
)
@seeded
@given(
    position=st.integers(0, 400),
    removed=st.integers(0, 3),
    inserted=st.binary(max_size=2) | st.sampled_from([b"9" * 15, b"-", b"\\", b"\\xff", b"[a/b]"]),
)
def test_any_damage_to_a_file_is_refused_by_its_name(
    tmp_path_factory, read, text, position, removed, inserted
):
    data, position = text.encode(), position % len(text)
    file = written(
        Path(tmp_path_factory.getbasetemp()),
        data[:position] + inserted + data[position + removed :],
    )
    try:
        read(file)
    except SettingsError as error:
        message = str(error)
    else:
        return
    assert message.startswith(str(file))
