"""Public models, from their hub names, against the libraries that they were made for."""

import functools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from carpool_client import Client
from carpool_server.backends.text import bfloat16
from carpool_server.backends.text.sentences import SENTENCES
from support.servers import serving
from support.text import post

pytestmark = [pytest.mark.frameworks, pytest.mark.downloads, pytest.mark.timeout(900)]
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
LONG = " ".join(SENTENCES * 2)
TEXTS = [
    *SENTENCES[:10],
    LONG,
    "今天的天气很好 我们一起去公园散步吧。",
    "Größe, naïve café: Привет, мир! مرحبا بالعالم 🚗 नमस्ते",
    "  Spaces\tand\nline ends  ",
    "[SEP] <s> a",
    "漢字" * 3000,
]


@functools.cache
def files_of(name):
    from huggingface_hub import snapshot_download

    return snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors", "*.model"])


def served(*sources, **settings):
    return serving(*sources, wait=False, poll_interval_s=0, **settings)


def largest_gap(server, output, expected, **columns):
    """Alone, as one request, and from many callers at once."""
    assert server.registry.started.wait(800)
    [name] = server.registry.entries
    assert server.registry.resolve(name).signature().mode == "batch"
    rows = [{key: [x[i]] for key, x in columns.items()} for i in range(len(expected))]
    with Client(server.grpc_address) as client, ThreadPoolExecutor(16) as callers:
        alone = [client.run(name, row) for row in rows]
        together = list(callers.map(lambda row: client.run(name, row), rows))
        whole = client.run(name, columns)[output]
    assert max(each.metadata.batch_size for each in together) > 1
    joined = (np.concatenate([x[output] for x in way]) for way in (alone, together))
    gap = max(float(np.abs(x - expected).max()) for x in (*joined, whole))
    print(f"{name}: {gap:.1e}")
    return gap


@pytest.mark.parametrize(
    "name",
    [
        MINILM,
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "sentence-transformers/distiluse-base-multilingual-cased-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/all-distilroberta-v1",
    ],
)
def test_embeddings_are_those_of_sentence_transformers(name):
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(files_of(name), device="cpu").encode(TEXTS, batch_size=2)
    with served(f"hf://{name}") as server:
        assert largest_gap(server, "embedding", expected, text=TEXTS) < 1e-4


def test_scores_are_those_of_a_cross_encoder():
    from sentence_transformers import CrossEncoder

    name, queries = "cross-encoder/ms-marco-MiniLM-L6-v2", ["Is the train late?"] * len(TEXTS)
    queries[1] = queries[10] = LONG[:3000]
    pairs = list(zip(queries, TEXTS, strict=True))
    expected = CrossEncoder(files_of(name), device="cpu").predict(pairs, batch_size=1)
    with served(f"hf://{name}") as server:
        assert largest_gap(server, "score", expected, query=queries, text=TEXTS) < 1e-4


def test_a_classifier_without_a_tokenizer_file_agrees_with_transformers():
    from transformers import pipeline

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    found = pipeline("text-classification", files_of(name), device="cpu", top_k=None)
    by_label = [sorted(x, key=lambda y: y["label"]) for x in found(TEXTS, truncation=True)]
    expected = np.array([[each["score"] for each in row] for row in by_label])
    with served(f"hf://{name}") as server:
        assert largest_gap(server, "probabilities", expected, text=TEXTS) < 1e-4
        assert post(server, "/predict", inputs="What a fine day!").json[0]["label"] == "POSITIVE"


def test_pairs_are_classified_as_transformers_does():
    from transformers import pipeline

    name, seconds = "cross-encoder/nli-deberta-v3-xsmall", TEXTS[::-1]
    found = pipeline("text-classification", files_of(name), device="cpu", top_k=None)
    pairs = [{"text": a, "text_pair": b} for a, b in zip(TEXTS, seconds, strict=True)]
    by_label = [sorted(x, key=lambda y: y["label"]) for x in found(pairs, truncation=True)]
    expected = np.array([[each["score"] for each in row] for row in by_label])
    with served(f"hf://{name}") as server:
        assert largest_gap(server, "probabilities", expected, text=TEXTS, text_pair=seconds) < 1e-4


@pytest.mark.parametrize(
    ("family", "pooling", "skips_padding"),
    [("modernbert", "cls", True), ("qwen3", "lasttoken", True), ("convbert", "mean", False)],
)
def test_padding_is_skipped_only_where_it_changes_nothing(tmp_path, family, pooling, skips_padding):
    """Their weights are random. ConvBERT's convolutions reach into its padding."""
    import torch
    import transformers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    sizes = {"hidden_size": 32, "embedding_size": 32, "intermediate_size": 64, "head_dim": 8}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4}
    sizes |= {"vocab_size": 30522, "pad_token_id": 0, "initializer_range": 0.2}
    torch.manual_seed(0)
    made = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **sizes))
    made.save_pretrained(tmp_path / "made")
    transformers.AutoTokenizer.from_pretrained(files_of(MINILM)).save_pretrained(tmp_path / "made")
    steps = [Transformer(str(tmp_path / "made"), max_seq_length=200), Pooling(32, pooling)]
    model = SentenceTransformer(modules=steps, device="cpu")
    model.save(str(tmp_path / "m"), create_model_card=False)
    with served(tmp_path / "m", cache_dir=str(tmp_path / "cache")) as server:
        assert server.registry.started.wait(800)
        answers = post(server, "/embed", inputs=TEXTS, normalize=False).json
        signature = server.registry.resolve("m").signature()
    np.testing.assert_allclose(answers, model.encode(TEXTS, batch_size=1), atol=1e-4)
    assert not signature.spec.note
    assert (signature.spec.measure.padding_cost < 1) == skips_padding
    assert (signature.mode == "batch") == skips_padding


def test_the_new_layout_with_prompts_and_several_poolings(tmp_path):
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling

    modes = ["lasttoken", "weightedmean", "cls", "max", "mean_sqrt_len_tokens"]
    steps = [
        SentenceTransformer(files_of(MINILM), device="cpu")[0],
        Pooling(384, modes, include_prompt=False),
        Dense(384 * 5, 32, activation_function=torch.nn.GELU(), use_residual=True),
        Normalize(),
    ]
    prompts = {"query": "A question: ", "document": "Text: "}
    model = SentenceTransformer(modules=steps, prompts=prompts, default_prompt_name="document")
    model.save(str(tmp_path / "m"), create_model_card=False)
    names = ["query", ""] * (len(TEXTS) // 2)
    pairs = zip(TEXTS, names, strict=True)
    expected = np.array([model.encode(text, prompt_name=name or None) for text, name in pairs])
    with served(tmp_path / "m") as server:
        assert largest_gap(server, "embedding", expected, text=TEXTS, prompt_name=names) < 1e-4


def test_what_cannot_be_exported_runs_in_pytorch(tmp_path, monkeypatch):
    from sentence_transformers import SentenceTransformer

    (tmp_path / "onnxscript.py").write_text("raise RuntimeError('this exporter is broken')")
    monkeypatch.syspath_prepend(tmp_path)
    folder = shutil.copytree(files_of(MINILM), tmp_path / "m")
    with served(folder, cache_dir=str(tmp_path / "cache")) as server:
        assert server.registry.started.wait(800)
        monkeypatch.undo()
        expected = SentenceTransformer(files_of(MINILM), device="cpu").encode(TEXTS, batch_size=2)
        assert largest_gap(server, "embedding", expected, text=TEXTS) < 1e-4
        assert "runs in PyTorch" in server.registry.resolve("m").signature().spec.note


def test_weights_that_do_not_fit_the_config_are_refused(tmp_path):
    folder = shutil.copytree(files_of(MINILM), tmp_path / "m")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 7}))
    with served(folder, cache_dir=str(tmp_path / "cache")) as server:
        assert server.registry.started.wait(800)
        assert "its weights lack encoder.layer.6" in server.registry.why_nothing_is_served()


@pytest.mark.parametrize(("file", "mode"), [("model", "batch"), ("model_quantized", "off")])
def test_a_dynamically_quantised_file_is_not_merged(file, mode):
    path = f"hf://Xenova/all-MiniLM-L6-v2/onnx/{file}.onnx"
    with served(models={"m": {"path": path, "text": {"pooling": "mean"}}}) as server:
        assert server.registry.started.wait(800)
        assert server.registry.resolve("m").signature("embed").mode == mode
        alone = post(server, "/embed", inputs=TEXTS[0]).json[0]
        np.testing.assert_allclose(post(server, "/embed", inputs=TEXTS).json[0], alone, atol=1e-6)


def test_bfloat16_is_merged_and_shows_its_error(monkeypatch):
    """On a processor without it, this runs OpenVINO in float32."""
    monkeypatch.setattr(bfloat16, "has_instructions", lambda: True)
    settings = {"path": f"hf://{MINILM}", "text": {"precision": "bfloat16"}}
    with served(f"hf://{MINILM}", models={"rough": settings}) as server:
        assert server.registry.started.wait(800)
        signature = server.registry.resolve("rough").signature()
        exact, rough = (
            np.array(post(server, "/embed", model=name, inputs=SENTENCES[:16]).json)
            for name in ("all-MiniLM-L6-v2", "rough")
        )
    shown = float(signature.spec.note.split("up to ")[1].split()[0])
    assert signature.mode == "batch"
    assert shown / 3 < np.abs(exact - rough).max() < min(3 * shown, 1e-2)


def test_langchain_is_served_and_told_about_token_ids(monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    import openai
    from langchain_openai import OpenAIEmbeddings

    with served(f"hf://{MINILM}") as server:
        assert server.registry.started.wait(800)
        where = {"base_url": f"http://{server.http_address}/v1", "api_key": "none"}
        embeddings = OpenAIEmbeddings(model=MINILM, check_embedding_ctx_length=False, **where)
        expected = post(server, "/embed", inputs=TEXTS).json
        np.testing.assert_allclose(embeddings.embed_documents(TEXTS), expected, atol=1e-5)
        np.testing.assert_allclose(embeddings.embed_query(TEXTS[0]), expected[0], atol=1e-5)
        # OpenAI's own vocabulary would have to be downloaded from OpenAI, so bytes stand in.
        import tiktoken

        ranks = {bytes([byte]): byte for byte in range(256)}
        bytewise = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=ranks, special_tokens={})
        monkeypatch.setattr(tiktoken, "encoding_for_model", lambda _: bytewise)
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            OpenAIEmbeddings(model=MINILM, **where).embed_documents(TEXTS[:2])
