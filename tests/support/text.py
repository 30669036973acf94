"""A tiny text repository, made without PyTorch, and what numpy says that it should answer."""

import json
import urllib.error
import urllib.request
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from carpool_server.backends.text.sentences import SENTENCES

WIDTH, MAX_TOKENS, POSITIONS = 8, 24, 64
_WORDS = sorted({w.strip(".,?!").lower() for s in SENTENCES for w in s.split()} | set(".,?!:天气"))
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "##s", "##ing", *_WORDS]
_random = np.random.default_rng(0)


def _weights(*shape):
    return _random.normal(size=shape).astype(np.float32)


WEIGHTS = {
    "words": _weights(len(VOCABULARY), WIDTH),
    "places": _weights(POSITIONS, WIDTH),
    "kinds": _weights(2, WIDTH),
    "scores": _weights(WIDTH, 3),
}
DENSE = {"linear.weight": _weights(4, WIDTH), "linear.bias": _weights(4)}


def tokenizer():
    made = Tokenizer(models.WordPiece({w: i for i, w in enumerate(VOCABULARY)}, unk_token="[UNK]"))
    made.normalizer = normalizers.BertNormalizer()
    made.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    made.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return made


def states(text, second=None, max_tokens=MAX_TOKENS, direction="right"):
    """Each token's state depends on its place, its side of a pair, and all the other tokens."""
    cutting = tokenizer()
    cutting.enable_truncation(max_tokens, direction=direction)
    found = cutting.encode(text, second)
    x = WEIGHTS["words"][found.ids] + WEIGHTS["kinds"][found.type_ids]
    x += WEIGHTS["places"][: len(x)]
    return np.tanh((x + x.mean(0)) / 4)


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def embedding(text, **cutting):
    return unit(states(text, **cutting).mean(0))


def logits(text, second=None):
    return states(text, second)[0] @ WEIGHTS["scores"]


def _graph(labels, quantised):
    node = helper.make_node
    nodes = [
        node("Gather", ["words", "input_ids"], ["by_word"]),
        node("Gather", ["kinds", "token_type_ids"], ["by_kind"]),
        node("Shape", ["input_ids"], ["length"], start=1),
        node("Slice", ["places", "zero", "length"], ["by_place"]),
        node("Sum", ["by_word", "by_kind", "by_place"], ["exact"]),
        node("DynamicQuantizeLinear", ["exact"], ["bytes", "scale", "offset"]),
        node("DequantizeLinear", ["bytes", "scale", "offset"], ["rough"]),
        node("Identity", ["rough" if quantised else "exact"], ["x"]),
        node("Cast", ["attention_mask"], ["flat_mask"], to=TensorProto.FLOAT),
        node("Unsqueeze", ["flat_mask", "two"], ["mask"]),
        node("Mul", ["x", "mask"], ["masked"]),
        node("ReduceSum", ["masked", "one"], ["total"]),
        node("ReduceSum", ["mask", "one"], ["count"]),
        node("Div", ["total", "count"], ["mean"]),
        node("Add", ["x", "mean"], ["mixed"]),
        node("Div", ["mixed", "four"], ["small"]),
        node("Tanh", ["small"], ["last_hidden_state"]),
        node("Gather", ["last_hidden_state", "first"], ["opening"], axis=1),
        node("MatMul", ["opening", "scores"], ["logits"]),
    ]
    constants = {"zero": [0], "one": [1], "two": [2], "first": 0, "four": np.float32(4)}
    constants |= WEIGHTS | {"scores": WEIGHTS["scores"][:, : labels or 1]}
    names = ("input_ids", "attention_mask", "token_type_ids")
    output, shape = ("logits", [labels]) if labels else ("last_hidden_state", ["tokens", WIDTH])
    graph = helper.make_graph(
        nodes,
        "tiny",
        [helper.make_tensor_value_info(n, TensorProto.INT64, ["rows", "tokens"]) for n in names],
        [helper.make_tensor_value_info(output, TensorProto.FLOAT, ["rows", *shape])],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()],
    )
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])


def repository(folder, labels=(), steps=("Pooling", "Normalize"), quantised=False, toml="[text]"):
    """With `labels`, it is a sequence classifier. It has the old layout, and its usual traps."""
    (folder / "onnx").mkdir(parents=True)
    onnx.save(_graph(len(labels), quantised), folder / "onnx" / "model.onnx")
    saved = tokenizer()
    saved.enable_truncation(5)
    saved.enable_padding(length=40)
    saved.save(str(folder / "tokenizer.json"))
    config = {"architectures": ["TinyModel"], "max_position_embeddings": POSITIONS}
    if labels:
        config["architectures"] = ["TinyForSequenceClassification"]
        config["id2label"] = dict(enumerate(labels))
    write(folder / "config.json", config)
    write(folder / "tokenizer_config.json", {"model_max_length": MAX_TOKENS if labels else 512})
    if toml:
        (folder / "carpool.toml").write_text(toml)
    if steps and not labels:
        _sentence_transformer(folder, steps)
    return folder


def _sentence_transformer(folder, steps):
    paths = ["", *(f"{place}_{step}" for place, step in enumerate(steps, 1))]
    kinds = [f"sentence_transformers.models.{step}" for step in ("Transformer", *steps)]
    modules = [{"path": path, "type": kind} for path, kind in zip(paths, kinds, strict=True)]
    write(folder / "modules.json", modules)
    write(folder / "sentence_bert_config.json", {"max_seq_length": MAX_TOKENS})
    write(folder / "1_Pooling" / "config.json", {"pooling_mode_mean_tokens": True})
    for path in (path for path in paths if path.endswith("Dense")):
        write(folder / path / "config.json", {"in_features": WIDTH, "out_features": 4})
        save_file(DENSE, folder / path / "model.safetensors")


def write(file, value):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(value))


class Reply(NamedTuple):
    status: int
    json: object
    headers: object


def post(server, path, data=None, /, **fields):
    """With neither data nor fields, it is a GET."""
    data = json.dumps(fields).encode() if fields else data
    request = urllib.request.Request(f"http://{server.http_address}{path}", data)
    try:
        response = urllib.request.urlopen(request, timeout=60)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return Reply(response.status, json.loads(response.read() or "null"), response.headers)
