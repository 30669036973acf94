"""Tabular models are found, but never in place of a model that has such files beside it."""

from pathlib import Path

import joblib
import pytest

from carpool_server.models.discovery.layout import Finder
from carpool_server.models.discovery.tree import LocalTree
from support.folders import write
from support.tabular import churn

STRAYS = {"scaler": churn()[:-1], "labels": {"names": ["a", "b"], "by": churn()}}


@pytest.mark.parametrize(
    ("files", "models"),
    [
        ("a.joblib b.ubj c.pkl notes.txt", {"a": "a.joblib", "b": "b.ubj", "c": "c.pkl"}),
        (
            "a/1/model.json b/model.txt c/1/x.skops",
            {"a": "a/1/model.json", "b": "b/model.txt", "c": "c/1/x.skops"},
        ),
        ("model.joblib model.json train.py scaler.pkl", {"top": "model.joblib"}),
        ("MLmodel model.pkl code/a.py artifacts/b.joblib", {"top": "MLmodel"}),
        ("a/2/MLmodel a/2/model.pkl", {"a": "a/2/MLmodel"}),
        ("a.onnx b.joblib c.pkl", {"a": "a.onnx", "b": "b.joblib", "c": "c.pkl"}),
        ("a.onnx scaler.joblib labels.pkl prep/scaler.pkl", {"a": "a.onnx"}),
        ("a/1/model.onnx a.pkl scaler.joblib labels.pkl", {"a": "a/1/model.onnx"}),
        ("a/1/model.py labels.pkl labels.toml", {"a": "a/1/model.py", "labels": "labels.pkl"}),
        ("a/1/model.onnx 2024/scaler.pkl vocabulary/model.txt", {"a": "a/1/model.onnx"}),
        ("1/churn.joblib 1/features.py 1/train.py", {"top": "1/churn.joblib"}),
        ("model.onnx 7/model.json", {"top": "model.onnx"}),
        ("a.onnx a.joblib labels.pkl model.json", {"a": "a.onnx"}),
        ("model.py model.pkl runs/100/model.pkl", {"top": "model.py"}),
        ("a/1/MLmodel a/1/serve.py", {"a": "a/1/serve.py"}),
        ("a/1/MLmodel a/1/agent.py", {"a": "a/1/MLmodel"}),
        ("MLmodel carpool.toml a/net.onnx", {"a": "a/net.onnx"}),
        ("MLmodel model.onnx", {"top": "model.onnx"}),
        ("a/1/net.onnx a/1/model.txt a/1/model.pkl", {"a": "a/1/net.onnx"}),
        ("a/1/serve.py a/1/forest.joblib a/1/model.json", {"a": "a/1/serve.py"}),
    ],
)
def test_which_files_are_models(tmp_path, files, models):
    write(top := tmp_path / "top", *files.split())
    for name in files.split():
        if name.endswith(("model.json", "model.txt")) and name.startswith(("a/", "b/")):
            (top / name).write_text('{"learner": {}}' if "json" in name else "tree\nversion=v4")
        elif name.endswith("agent.py"):
            (top / name).write_text("class Agent(PythonModel): ...")
        elif name.endswith("serve.py"):
            (top / name).write_text("class Model: ...")
        elif name.endswith((".joblib", ".pkl")):
            content = STRAYS.get(Path(name).stem, churn())
            joblib.dump(content, top / name, compress=3 * name.endswith(".joblib"))
    found = Finder(LocalTree(), str(top), None).find().models
    paths = {name: [v.path for v in model.versions.values()] for name, model in found.items()}
    assert paths == {name: [top / path] for name, path in models.items()}
