import pytest

from carpool_server.models.sources import Source, SourceError, parse_source, parse_sources
from carpool_server.settings import ServerSettings


@pytest.mark.parametrize(
    ("argument", "location", "name"),
    [
        ("/m/a.onnx", "/m/a.onnx", None),
        ("a=/m/b/", "/m/b", "a"),
        ("a=~/b", "/home/me/b", "a"),
        ("/runs/lr=0.1/model.onnx", "/runs/lr=0.1/model.onnx", None),
        ("a=/runs/lr=0.1", "/runs/lr=0.1", "a"),
        ("file:///my%20models", "/my models", None),
        ("a=hf://org/repo@v1/model.onnx", "hf://org/repo@v1/model.onnx", "a"),
        ("s3://bucket/day=1/m", "s3://bucket/day=1/m", None),
    ],
)
def test_an_argument(monkeypatch, argument, location, name):
    monkeypatch.setenv("HOME", "/home/me")
    source = parse_source(argument)
    assert source == Source(location, name)
    assert source.is_remote == (not location.startswith("/"))


def test_a_path_that_exists_is_not_split(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "epoch=3.onnx").touch()
    assert parse_source("epoch=3.onnx") == Source(str(tmp_path / "epoch=3.onnx"))


@pytest.mark.parametrize(
    ("argument", "message"),
    [("a b=x", "'a b' cannot be"), ("=x", "'' cannot be"), ("..=x", "cannot be"), ("a=", "a path")],
)
def test_a_bad_argument(argument, message):
    with pytest.raises(SourceError, match=message):
        parse_source(argument)


def test_arguments_override_paths_in_the_config_file():
    server = ServerSettings(models={"a": {"path": "/old"}, "b": {"path": "/b"}, "c": {}})
    sources = parse_sources(["a=/new", "/r", "/r/"], server)
    assert sources == [Source("/new", "a"), Source("/r"), Source("/b", "b")]


def test_a_name_is_given_once():
    with pytest.raises(SourceError, match="'a' is given to two paths"):
        parse_sources(["a=/x", "a=/y"], ServerSettings())
