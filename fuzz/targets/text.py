"""A text repository's JSON files, one to a line, and on the last line a text route's body."""

import json
import tempfile
from pathlib import Path

from carpool_server.backends import LoadError
from carpool_server.backends.text.repository import read_repository
from carpool_server.protocols.common.json_body import parse_object
from carpool_server.protocols.text import fields
from carpool_server.settings import TextSettings
from fuzz.targets import common

_FILES = (
    *("config.json", "modules.json", "p/config.json", "sentence_bert_config.json"),
    *("config_sentence_transformers.json", "tokenizer_config.json"),
)
_STEPS = [
    {"path": path, "type": f"sentence_transformers.{kind}"}
    for path, kind in (("", "Transformer"), ("p", "Pooling"), ("n", "Normalize"))
]
_CLASSIFIER = {"architectures": ["XForSequenceClassification"], "n_positions": 9}
_PROMPTS = {"prompts": {"q": "a"}, "default_prompt_name": "q", "truncate_dim": 2}
SEEDS = [
    "\n".join(map(json.dumps, lines)).encode()
    for lines in (
        ({}, _STEPS, {"pooling_mode": ["cls"]}, {"max_seq_length": 8}, _PROMPTS, {"input": "a"}),
        (_CLASSIFIER | {"id2label": {"0": "a", "1": "b"}}, {"input": ["é"], "dimensions": 2}),
        (_CLASSIFIER | {"num_labels": 1}, {"input": ["a", "b"], "encoding_format": "base64"}),
    )
]


def check(data):
    *files, body = data.split(b"\n")
    return all([_read_repository(files), common.attempt(_read_body, body)])


def _read_repository(contents):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "p").mkdir()
        for name, content in zip(_FILES, contents, strict=False):
            Path(folder, name).write_bytes(content)
        try:
            found = read_repository(Path(folder), TextSettings())
        except LoadError:
            return False
    assert found.max_tokens > 0
    assert found.folder.is_relative_to(folder)
    return True


def _read_body(data):
    body = parse_object(data)
    assert all(isinstance(text, str) and text for text in fields.texts(body.get("input"), "input"))
    assert (fields.count(body, "dimensions") or 1) > 0
    assert fields.choice(body, "encoding_format", "float", "base64") in ("float", "base64")
    return True
