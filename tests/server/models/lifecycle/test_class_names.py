"""The files that settings name are followed, and each version answers with its own names."""

import numpy as np
import pytest
from tritonclient import grpc as triton

from carpool_server.models.lifecycle.class_names import RELEASE_SECONDS, NamesByVersion
from carpool_server.settings import writers
from support.folders import write
from support.lifecycle import driven, put

CONFIG = 'output { name: "y" label_filename: "labels.txt" }\n'


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "QUIET_SECONDS", 0)
    put(tmp_path, "m/1", 1)
    write(tmp_path, "m/config.pbtxt", content=CONFIG)
    label(tmp_path / "m", "cat")
    return tmp_path / "m"


def label(model, first):
    (model / "labels.txt").write_text(f"{first}\n" + "other\n" * 15)


def best(server, version=""):
    x = triton.InferInput("x", [1, 16], "FP32").set_data_from_numpy(np.eye(1, 16, dtype="f"))
    wanted = [triton.InferRequestedOutput("y", class_count=1)]
    with triton.InferenceServerClient(server.server.grpc_address) as client:
        top = client.infer("m", [x], str(version), outputs=wanted).as_numpy("y")
    return "".join(top.ravel()[0].decode().split(":", 2)[2:])


def test_a_changed_file_is_read(model):
    with driven(model) as server:
        label(model, "tabby")
        server.poll()
        assert best(server) == "tabby"


@pytest.mark.parametrize("order", ["names version", "version names", "both"])
@pytest.mark.parametrize("case", ["replaces", "beside", "broken"])
def test_a_release_in_any_order(model, order, case):
    if case == "beside":
        write(model, "config.pbtxt", content=CONFIG + "version_policy { all {} }")
    with driven(model) as server:
        for step in order.split():
            if step != "version":
                label(model, "dog")
            if step != "names":
                write(model, "2/model.onnx") if case == "broken" else put(model, "2", 2)
            server.poll()
        if case != "replaces":
            assert best(server, 1) == "cat"
        put(model, "2", 3)
        server.poll()
        assert best(server) == "dog"


def test_a_correction_long_before_or_after_a_release_is_for_every_version():
    names, typo, right = NamesByVersion(), {"y": ("cta",)}, {"y": ("cat",)}
    names.update(typo, {1}, set(), 0)
    names.update(right, {1}, set(), 1)
    assert names.update(right, {1, 2}, set(), 1 + RELEASE_SECONDS) == {1: right, 2: right}
    assert names.update(typo, {1, 2}, set(), 1 + 2 * RELEASE_SECONDS) == {1: typo, 2: typo}


def test_a_second_release_does_not_take_the_names_of_the_first():
    names, cat, dog = NamesByVersion(), {"y": ("cat",)}, {"y": ("dog",)}
    names.update(cat, {1}, set(), 0)
    names.update(dog, {1, 2}, set(), 1)
    assert names.update(dog, {1, 2, 3}, set(), 2) == {1: cat, 2: dog, 3: dog}


def test_a_version_that_failed_on_its_warm_up_data_loads_once_that_is_mended(model):
    given = "key: 'x' value { dims: [1, 16] input_data_file: 'x' }"
    write(model, "config.pbtxt", content=f"model_warmup {{ batch_size: 1 inputs {{ {given} }} }}")
    with driven(model) as server:
        assert server.states("m") == {1: "FAILED"}
        write(model, "warmup/x", content="\0" * 64)
        server.poll()
        assert server.answer("m") == 1


@pytest.mark.parametrize("name", ["batching_params.pbtxt", "assets.extra/records"])
def test_tf_servings_files_are_part_of_a_version(model, name):
    with driven(model) as server:
        write(model, f"1/{name}")
        server.poll()
        assert server.gates.loads == ["m/1", "m/1"]


NAMES = "cat\n" + "other\n" * 15


@pytest.mark.parametrize(
    ("text", "name", "told"),
    [
        ("\n" + NAMES, "cat", ""),
        (NAMES + "\n\n", "cat", ""),
        (NAMES.replace("\n", "\r\r\n"), "cat", ""),
        (NAMES.replace("\n", " \r"), "cat", ""),
        (NAMES.replace("cat", "a\u2028cat"), "a\u2028cat", ""),
        (NAMES.replace("cat", ""), "", ""),
        ("Labels\n" + NAMES, "", "16 classes and 17 class names"),
        ("cat\ndog\n", "cat", "16 classes and 2 class names"),
    ],
    ids=["blank first", "blank last", "crcrlf", "cr", "u2028", "unnamed", "title", "short"],
)
def test_names_as_people_save_them(model, caplog, text, name, told):
    (model / "labels.txt").write_bytes(text.encode())
    with driven(model) as server:
        assert best(server) == name
    assert told in caplog.text if told else not caplog.text
