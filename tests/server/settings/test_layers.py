import pytest

from carpool_server.settings import Layer, ServerSettings, SettingsError, read_model_settings


def layered(higher, lower):
    return read_model_settings("m", ServerSettings(), translated=Layer("x", higher), flags=lower)


def test_each_key_comes_from_the_most_specific_layer_that_has_it(tmp_path):
    def attrs(value, keys):
        return {"attrs": dict.fromkeys(keys, value)}

    (tmp_path / "carpool.toml").write_text("attrs = { a = 'file', b = 'file' }")
    server = ServerSettings(models={"m": attrs("config", "a"), "other": attrs("other", "abcd")})
    settings = read_model_settings(
        "m",
        server,
        file=tmp_path / "carpool.toml",
        translated=Layer(tmp_path / "config.pbtxt", attrs("pbtxt", "abc")),
        flags=attrs("flag", "abcd"),
    )
    assert settings.attrs == {"a": "config", "b": "file", "c": "pbtxt", "d": "flag"}


def test_a_key_set_to_its_default_still_overrides():
    higher, lower = {"max_batch_size": 256}, {"max_batch_size": 8, "batch_timeout_ms": 3}
    batching = layered({"batching": higher}, {"batching": lower}).batching
    assert (batching.max_batch_size, batching.batch_timeout_ms) == (256, 3)


@pytest.mark.parametrize(
    ("higher", "lower", "most", "allowed"),
    [
        ({"max_batch_size": 24}, {"allowed_batch_sizes": [8, 16, 64]}, 24, (8, 16, 24)),
        ({"max_batch_size": 16}, {"allowed_batch_sizes": [8, 16, 64]}, 16, (8, 16)),
        ({"max_batch_size": 99}, {"allowed_batch_sizes": [8], "max_batch_size": 8}, 99, (8, 99)),
        ({"allowed_batch_sizes": [8, 16]}, {"max_batch_size": 64}, 16, (8, 16)),
        ({"allowed_batch_sizes": [], "max_batch_size": 4}, {"allowed_batch_sizes": [8]}, 4, ()),
        ({}, {"max_batch_size": None}, 256, ()),
    ],
)
def test_batch_sizes_from_two_layers(higher, lower, most, allowed):
    batching = layered({"batching": higher}, {"batching": lower}).batching
    assert (batching.max_batch_size, batching.allowed_batch_sizes) == (most, allowed)


@pytest.mark.parametrize(
    ("higher", "lower", "expected"),
    [
        ({"latest": 1}, {"all": True}, (1, False, ())),
        ({"specific": [2]}, {"latest": 3}, (1, False, (2,))),
        ({"all": False}, {"all": True}, (1, False, ())),
        ({"all": False}, {"latest": 3}, (3, False, ())),
        ({"labels": {"a": 1}}, {"all": True}, (1, True, ())),
    ],
)
def test_version_policies_from_two_layers(higher, lower, expected):
    versions = layered({"versions": higher}, {"versions": {**lower, "labels": {"b": 2}}}).versions
    assert (versions.latest, versions.all, versions.specific) == expected
    assert versions.labels == {"b": 2, **higher.get("labels", {})}


@pytest.mark.parametrize(
    ("higher", "lower", "shape", "max_shape"),
    [
        ({"max_shape": [-1, 9]}, {"shape": [-1, -1]}, (-1, -1), (-1, 9)),
        ({"shape": [-1]}, {"max_shape": [-1, 9]}, (-1,), None),
        ({"max_shape": [9]}, {"shape": [-1, -1]}, None, (9,)),
    ],
)
def test_shapes_from_two_layers(higher, lower, shape, max_shape):
    tensor = layered({"inputs": {"x": higher}}, {"inputs": {"x": lower}}).inputs["x"]
    assert (tensor.shape, tensor.max_shape) == (shape, max_shape)


def test_a_fault_is_blamed_on_its_own_layer():
    with pytest.raises(SettingsError, match=r"^the command line: batching\.max_batch_size"):
        layered({"batching": {"max_batch_size": 4}}, {"batching": {"max_batch_size": -1}})


def test_a_pool_that_is_overridden_need_not_exist():
    settings = layered({"execution": {"pool": "default"}}, {"execution": {"pool": "gone"}})
    assert settings.execution.pool == "default"
