"""What a text repository declares is what is served, on a tiny model with a reference in numpy."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import processors

from carpool_batching import InvalidInput
from carpool_client import Client
from carpool_server.backends import LoadError, LoadOptions, backend_for
from carpool_server.backends.text.sentences import SENTENCES
from carpool_server.backends.text.tokenizer import Tokenizer
from carpool_server.models.discovery.scanner import Scanner
from carpool_server.settings import ModelSettings
from support import stores, text
from support.command_line import carpool
from support.servers import serving
from support.text import post, repository, states, unit, write

LONG = " ".join(SENTENCES)
TEXTS = [*SENTENCES[:8], LONG, "天气 🚗", ""]


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def load(folder, **table):
    path, given = folder / "onnx" / "model.onnx", ModelSettings(text=table)
    [session] = backend_for(path, given).load(path, LoadOptions(text=given.text)).values()
    return session


def run(session, **columns):
    return session.run({name: np.array(texts, object) for name, texts in columns.items()})


POOLINGS = {
    "cls": ("cls_token", lambda x: x[0]),
    "max": ("max_tokens", lambda x: x.max(0)),
    "mean": ("mean_tokens", lambda x: x.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda x: x.sum(0) / len(x) ** 0.5),
    "weightedmean": ("weightedmean_tokens", lambda x: np.average(x, 0, range(1, len(x) + 1))),
    "lasttoken": ("lasttoken", lambda x: x[-1]),
}


@pytest.mark.parametrize("modes", [*([mode] for mode in POOLINGS), ["cls", "mean"]], ids=str)
@pytest.mark.parametrize("layout", ["old", "new"])
def test_pooling_is_read_from_both_layouts(tmp_path, modes, layout):
    repository(tmp_path, steps=["Pooling"])
    config = {f"pooling_mode_{POOLINGS[mode][0]}": True for mode in modes}
    if layout == "new":
        config = {"pooling_mode": modes if modes[1:] else modes[0]}
        modules = (tmp_path / "modules.json").read_text().replace(".models.", ".base.modules.x.")
        (tmp_path / "modules.json").write_text(modules, "utf-8-sig")
        write(tmp_path / "sentence_bert_config.json", {"transformer_task": "feature-extraction"})
        write(tmp_path / "tokenizer_config.json", {"model_max_length": text.MAX_TOKENS})
    write(tmp_path / "1_Pooling" / "config.json", config)
    expected = [np.hstack([POOLINGS[mode][1](states(x)) for mode in modes]) for x in TEXTS]
    close(run(load(tmp_path), text=TEXTS)["embedding"], expected)


def test_a_dense_step_has_a_tanh_unless_it_says(tmp_path):
    session = load(repository(tmp_path, steps=["Pooling", "Dense", "Normalize"]))
    pooled = np.array([states(x).mean(0) for x in TEXTS])
    expected = np.tanh(pooled @ text.DENSE["linear.weight"].T + text.DENSE["linear.bias"])
    close(run(session, text=TEXTS)["embedding"], unit(expected))
    assert run(session, text=[])["embedding"].shape == (0, 4)


def test_a_prompt_is_attended_to_but_may_be_left_out_of_pooling(tmp_path):
    repository(tmp_path)
    library = {"prompts": {"query": "the train: "}, "default_prompt_name": "query"}
    write(tmp_path / "config_sentence_transformers.json", library)
    write(tmp_path / "1_Pooling" / "config.json", {"include_prompt": False})
    session = load(tmp_path, prompts={"none": ""})
    answers = run(session, text=["was late"] * 2, prompt_name=["", "none"])["embedding"]
    close(answers, [unit(states("the train: was late")[4:].mean(0)), text.embedding("was late")])
    with pytest.raises(InvalidInput, match="unknown prompt_name 'x'; the model has 'none'"):
        run(session, text=["a"], prompt_name=["x"])


def test_a_reranker_gets_pairs_and_its_own_activation(tmp_path):
    repository(tmp_path, labels=["score"])
    columns = {"query": ["Where is the train?", LONG] * 5, "text": TEXTS[:10]}
    logits = np.array([text.logits(*pair)[0] for pair in zip(*columns.values(), strict=True)])
    close(run(load(tmp_path), **columns)["score"], 1 / (1 + np.exp(-logits)))
    config = json.loads((tmp_path / "config.json").read_text())
    config["sbert_ce_default_activation_function"] = "torch.nn.modules.linear.Identity"
    write(tmp_path / "config.json", config)
    close(run(load(tmp_path), **columns)["score"], logits)


@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
def test_a_classifier_names_its_labels(tmp_path, problem):
    repository(tmp_path, labels="abc")
    config = json.loads((tmp_path / "config.json").read_text())
    write(tmp_path / "config.json", config | {"problem_type": problem})
    answers, odds = run(load(tmp_path), text=TEXTS), np.exp([text.logits(x) for x in TEXTS])
    close(answers["probabilities"], odds / (1 + odds if problem else odds.sum(1, keepdims=True)))
    assert answers["label"].tolist() == ["abc"[best] for best in odds.argmax(1)]


def _modules(*kinds, path=""):
    return [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind in kinds]


@pytest.mark.parametrize(
    ("file", "content", "complaint"),
    [
        ("modules.json", None, r"set pooling under \[text\]"),
        ("1_Pooling/config.json", None, "has no 1_Pooling/config.json"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode 'median'"),
        ("1_Pooling/config.json", {"include_prompt": "no"}, "should be true or false"),
        ("modules.json", _modules("Transformer", "Pooling", "LSTM"), "step 2 is .*LSTM"),
        ("modules.json", _modules("Transformer", path="../x"), "outside the model's folder"),
        ("modules.json", {}, "should be a list"),
        ("2_Dense/model.safetensors", None, "Dense step has no .* pytorch_model.bin"),
        ("2_Dense/config.json", {"activation_function": "mine.Tanh"}, "activation 'mine.Tanh'"),
        ("sentence_bert_config.json", {"processing_kwargs": {"a": 1}}, "processing_kwargs"),
        ("config_sentence_transformers.json", {"default_prompt_name": "q"}, "add that to prompts"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("tokenizer.json", {}, "cannot read tokenizer.json"),
        ("tokenizer.json", None, "it has no tokenizer.json"),
        ("config.json", [], "config.json should be a JSON object"),
    ],
)
def test_what_is_missing_or_unknown_is_refused(tmp_path, file, content, complaint):
    repository(tmp_path, steps=["Pooling", "Dense"])
    (tmp_path / file).unlink() if content is None else write(tmp_path / file, content)
    with pytest.raises(LoadError, match=complaint):
        load(tmp_path)


def test_settings_supply_what_is_missing_and_contradict_nothing(tmp_path):
    bare = repository(tmp_path / "bare", steps=())
    session = load(bare, pooling="mean", normalize=True, max_tokens=10)
    close(run(session, text=[LONG])["embedding"], [text.embedding(LONG, max_tokens=10)])
    with pytest.raises(LoadError, match="the model takes 64"):
        load(bare, pooling="mean", max_tokens=65)
    write(bare / "config.json", {})
    write(bare / "tokenizer_config.json", {"model_max_length": 1e30})
    with pytest.raises(LoadError, match=r"set max_tokens under \[text\]"):
        load(bare, pooling="mean")
    with pytest.raises(LoadError, match="was trained with mean pooling"):
        load(repository(tmp_path / "whole"), pooling="cls")


_PIECES = st.sampled_from(["the ", "trains ", "天", "?", " " * 9, "x" * 150, "ride " * 99])
_TEXT = st.lists(_PIECES, max_size=40).map("".join)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(_TEXT, st.none() | _TEXT, st.integers(6, 13), st.booleans(), st.booleans())
def test_texts_are_cut_as_the_library_cuts_them(first, second, length, left, as_roberta):
    library = text.tokenizer()
    if as_roberta:
        library.post_processor = processors.RobertaProcessing(("[SEP]", 3), ("[CLS]", 2))
    ours = Tokenizer(library.to_str(), length, False).encode(first, second, left)
    whole = library.encode(first, second)
    library.enable_truncation(length, direction="left" if left else "right")
    theirs = library.encode(first, second)
    assert ours == (theirs.ids, theirs.type_ids, len(whole.ids) > length)


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_callers_are_merged_and_get_their_own_answers(tmp_path, isolation):
    toml = f"[text]\n[execution]\nisolation = '{isolation}'\n[batching]\nbatch_timeout_ms = 20"
    repository(tmp_path / "m" / "3", toml="")
    (tmp_path / "m" / "carpool.toml").write_text(toml)
    with serving(tmp_path) as server, Client(server.grpc_address) as client:
        signature = server.registry.resolve("m", 3).signature()
        assert (signature.mode, signature.verdict.finding.name) == ("batch", "SAFE")
        with ThreadPoolExecutor(16) as callers:
            answers = list(callers.map(lambda x: client.run("m", {"text": [x]}), SENTENCES))
        close(
            client.run("m", {"text": TEXTS * 30})["embedding"], [*map(text.embedding, TEXTS)] * 30
        )
        close(post(server, "/embed", inputs=LONG).json, [text.embedding(LONG)])
    close([x["embedding"][0] for x in answers], [*map(text.embedding, SENTENCES)])
    assert max(x.metadata.batch_size for x in answers) > 1


def test_a_dynamically_quantised_file_runs_each_text_alone(tmp_path):
    with serving(repository(tmp_path / "m", quantised=True)) as server:
        assert server.registry.resolve("m").signature().mode == "off"
        together = post(server, "/embed", inputs=SENTENCES).json
        assert together == [post(server, "/embed", inputs=x).json[0] for x in SENTENCES]


def test_a_folder_that_served_token_ids_still_does(tmp_path):
    repository(tmp_path / "whole", toml="")
    repository(tmp_path / "bare", steps=(), toml="")
    ids = {"input_ids": [[2, 3]], "attention_mask": [[1, 1]], "token_type_ids": [[0, 0]]}
    with serving(tmp_path) as server, Client(server.grpc_address) as client:
        for name in ("whole", "bare"):
            close(client.run(name, ids)["last_hidden_state"][0], states(""))
        close(client.run("whole", {"text": ["the sea"]})["embedding"], [text.embedding("the sea")])
        close(post(server, "/embed", inputs="the sea").json, [text.embedding("the sea")])
        assert (
            "pooling under [text]" in post(server, "/embed", model="bare", inputs="a").json["error"]
        )


def test_text_needs_no_name_where_token_ids_are_taken_too(tmp_path):
    wanted = [text.embedding("the sea")]
    with serving(repository(tmp_path / "m", toml="")) as server:
        with Client(server.grpc_address) as client:
            close(client.run("m", ["the sea"])["embedding"], wanted)
            close(client.run("m", "the sea")["embedding"], wanted)
        for asked, answer in (("instances", "predictions"), ("inputs", "outputs")):
            close(post(server, "/v1/models/m:predict", **{asked: ["the sea"]}).json[answer], wanted)


@pytest.mark.parametrize("toml", ["[text]", ""], ids=["text", "also token ids"])
def test_it_is_a_node_of_a_pipeline(tmp_path, toml):
    repository(tmp_path / "m", toml=toml)
    (tmp_path / "p").mkdir()
    (tmp_path / "p" / "carpool.toml").write_text(PIPELINE)
    with serving(tmp_path) as server, Client(server.grpc_address) as client:
        close(client.run("p", {"words": TEXTS})["vector"], [*map(text.embedding, TEXTS)])


PIPELINE = """
[graph]
arguments = ["words"]
results = { vector = "m.embedding" }
nodes.m.inputs = { text = "words" }
"""


def test_a_hub_repository_is_fetched_without_its_spare_files(tmp_path):
    made = repository(tmp_path / "made", steps=["Pooling", "Dense", "Normalize"], toml="")
    files = {f.relative_to(made).as_posix(): f.read_bytes() for f in made.rglob("*.*")}
    spare = {"model.safetensors": b"x", "train.py": b"x", "onnx/model_O4.onnx": b"x"}
    with stores.hub(tmp_path / "hub") as hub:
        hub.files.update(files | spare)
        with serving("hf://owner/m", cache_dir=str(tmp_path / "cache")) as server:
            reply = post(server, "/v1/embeddings", model="owner/m", input="a").json
            assert (reply["model"], len(reply["data"][0]["embedding"])) == ("owner/m", 4)
            assert post(server, "/v1/models/owner/m").json["owned_by"] == "owner"
            assert post(server, "/v1/models/other%2Fm").json["error"]["code"] == "model_not_found"
    [top] = (tmp_path / "cache").glob("*/files/*")
    assert {f.relative_to(top).as_posix() for f in top.rglob("*.*")} == files.keys()


def test_weights_alone_are_found_whatever_a_trainer_left_beside_them(tmp_path):
    folder = repository(tmp_path / "m", steps=["Pooling", "Dense"], toml="")
    shutil.rmtree(folder / "onnx")
    for name in ("model.safetensors", "optimizer.pt", "scheduler.pt"):
        (folder / name).write_bytes(b"x")
    shutil.copytree(folder, tmp_path / "copy")
    (tmp_path / "copy").rename(folder / "checkpoint-5")
    scanner = Scanner(folder)
    [before] = scanner.scan().models["m"].versions.values()
    assert before.path == folder / "model.safetensors"
    write(folder / "2_Dense" / "config.json", {"bias": False})
    assert scanner.scan().models["m"].versions[1].fingerprint != before.fingerprint


@pytest.mark.parametrize("toml", ["[text]", ""], ids=["text", "also token ids"])
def test_the_commands_use_text(tmp_path, toml):
    folder, source = repository(tmp_path / "m", toml=toml), tmp_path / "in.jsonl"
    source.write_text("".join(json.dumps({"text": x}) + "\n" for x in TEXTS))
    report = carpool("inspect", folder, "--seconds", 0.2)
    assert report.exit_code == 0
    assert "embedding" in report.stdout
    with serving(folder) as server:
        where = ("--server", server.grpc_address)
        assert carpool("run", "m", source, "--output", tmp_path / "out.npy", *where).exit_code == 0
        (table := tmp_path / "in.csv").write_text('text\n"the sea, at nine"\n007\n')
        assert carpool("run", "m", table, "--output", tmp_path / "csv.npy", *where).exit_code == 0
        report = carpool("bench", "m", "--concurrency", 2, "--seconds", 0.2, *where)
        assert report.exit_code == 0
        assert "text [1]" in report.stdout
    close(np.load(tmp_path / "csv.npy"), [*map(text.embedding, ["the sea, at nine", "007"])])
    close(np.load(tmp_path / "out.npy"), [*map(text.embedding, TEXTS)])
