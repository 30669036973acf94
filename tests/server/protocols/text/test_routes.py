"""The text routes, through the clients that they are for."""

import json
import subprocess
import time

import cohere
import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient

from carpool_server.backends.text.sentences import SENTENCES
from carpool_server.observability.example_call import example_call
from carpool_server.serving.sleeping import SleepingVersion
from support import text
from support.lifecycle import eventually
from support.servers import metric, serving
from support.text import embedding, post, repository, unit

VERSION = "X-Model-Version"
LONG = " ".join(SENTENCES)
QUERY, DOCUMENTS = "Where is the train?", [*SENTENCES[:4], LONG]
LOGITS = np.array([text.logits(QUERY, document)[0] for document in DOCUMENTS])
SCORES, BEST_FIRST = 1 / (1 + np.exp(-LOGITS)), np.argsort(-LOGITS).tolist()


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("text")
    repository(root / "embedder", toml="text.prompts.query = 'the: '")
    repository(root / "reranker", labels=["score"])
    repository(root / "classifier", labels="abc")
    with serving(root, max_request_bytes="4 MiB") as running:
        running.url = f"http://{running.http_address}"
        yield running


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as made:
        yield made


@pytest.mark.parametrize("form", [{}, {"encoding_format": "float"}])
def test_openai_embeddings(client, form):
    texts = [LONG, "Thank you!", "天气"]
    reply = client.embeddings.create(model="embedder", input=texts, **form)
    close([each.embedding for each in reply.data], [*map(embedding, texts)])
    assert [each.index for each in reply.data] == [0, 1, 2]
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == text.MAX_TOKENS + 5 + 4
    assert reply.truncated == [0]


def test_base64_is_sent_when_it_is_asked_for(server):
    reply = post(server, "/v1/embeddings", input="a", encoding_format="base64")
    assert isinstance(reply.json["data"][0]["embedding"], str)
    assert "truncated" not in reply.json
    assert "x-truncated-inputs" not in reply.headers


def test_a_whole_number_may_have_a_point(server):
    close(post(server, "/embed", inputs="a", dimensions=2.0).json, [unit(embedding("a")[:2])])


def test_openai_dimensions_and_prompts(client):
    more = {"dimensions": 3, "extra_body": {"prompt_name": "query"}}
    reply = client.embeddings.create(model="embedder", input="sea", **more)
    close(reply.data[0].embedding, unit(embedding("the: sea")[:3]))


@pytest.mark.parametrize(
    ("fields", "param", "complaint"),
    [
        ({"input": ""}, "input", "empty text"),
        ({"input": []}, "input", "empty list"),
        ({"input": ["a", ""]}, "input", "empty text at index 1"),
        ({"input": ["a", None]}, "input", "null at index 1"),
        ({"input": [1, 2]}, "input", "check_embedding_ctx_length=False"),
        ({"input": [[1, 2]]}, "input", "check_embedding_ctx_length=False"),
        ({"dimensions": 9}, "dimensions", "the model gives 8"),
        ({"dimensions": 0}, "dimensions", "from 1"),
        ({"dimensions": True}, "dimensions", "a whole number"),
        ({"encoding_format": "int8"}, "encoding_format", "'float' or 'base64'"),
        ({"model": "reranker"}, None, "Its task is to rerank"),
    ],
)
def test_openai_errors(client, fields, param, complaint):
    with pytest.raises(openai.BadRequestError, match=complaint) as raised:
        client.embeddings.create(**{"model": "embedder", "input": "a", **fields})
    assert (raised.value.type, raised.value.param) == ("invalid_request_error", param)


@pytest.mark.parametrize(
    ("body", "status", "complaint"),
    [
        (b'{"input": "caf\xe9"}', 400, "not UTF-8"),
        (b'{"input": "\\ud800"}', 400, "surrogate"),
        (b'{"input": "\\udc00"}', 400, "surrogate"),
        (b"", 400, "not valid JSON"),
        (json.dumps({"input": ["a"] * 5000}).encode(), 413, "the most is 4096"),
    ],
    ids=["latin-1", "high surrogate", "low surrogate", "nothing", "too many"],
)
def test_bad_bodies(server, body, status, complaint):
    reply = post(server, "/v1/embeddings", body)
    assert reply.status == status
    assert complaint in reply.json["error"]["message"]


def test_a_huge_text_is_cut_and_a_huge_product_is_refused(server):
    reply = post(server, "/embed", inputs=LONG * 1000)
    close(reply.json, [embedding(LONG)])
    assert reply.headers["x-truncated-inputs"] == "1"
    assert post(server, "/v2/rerank", query=LONG * 100, documents=["a"] * 100).status == 413


def test_the_list_of_models_suits_openai_and_tf_serving(server, client):
    assert [model.id for model in client.models.list()] == ["classifier", "embedder", "reranker"]
    assert client.models.retrieve("embedder").object == "model"
    assert len(post(server, "/v1/models").json["models"]) == 3
    [status] = post(server, "/v1/models/embedder").json["model_version_status"]
    assert status["state"] == "AVAILABLE"
    assert "signature_def" in post(server, "/v1/models/embedder/metadata").json["metadata"]
    with pytest.raises(openai.NotFoundError) as raised:
        client.embeddings.create(model="text-embedding-3-small", input="a")
    assert raised.value.code == "model_not_found"


def test_the_tensor_protocols_take_text(server):
    reply = post(server, "/v1/models/embedder:predict", instances=[{"text": "the sea"}])
    close(reply.json["predictions"], [embedding("the sea")])
    reply = post(server, "/v1/models/embedder:predict", instances=["the sea"])
    close(reply.json["predictions"], [embedding("the sea")])
    tensor = {"name": "text", "datatype": "BYTES", "shape": [1], "data": ["the sea"]}
    reply = post(server, "/v2/models/embedder/infer", inputs=[tensor])
    close(reply.json["outputs"][0]["data"], embedding("the sea"))


@pytest.mark.parametrize("kind", [cohere.Client, cohere.ClientV2])
def test_cohere(server, kind):
    client = kind(api_key="none", base_url=server.url)
    reply = client.rerank(model="reranker", query=QUERY, documents=DOCUMENTS, top_n=3)
    assert [each.index for each in reply.results] == BEST_FIRST[:3]
    close([each.relevance_score for each in reply.results], SCORES[BEST_FIRST[:3]])
    assert "cut to 24 tokens" in reply.meta.warnings[0]
    with pytest.raises(cohere.BadRequestError, match="empty list"):
        client.rerank(model="reranker", query=QUERY, documents=[])


@pytest.mark.parametrize("path", ["/v1/rerank", "/rerank"])
def test_documents_may_be_objects_and_be_cut(server, path):
    more = {"return_documents": True, "max_tokens_per_doc": 2}
    [result] = post(server, path, query=QUERY, documents=[{"text": LONG}], **more).json["results"]
    assert result["document"] == {"text": LONG}
    close(result["relevance_score"], 1 / (1 + np.exp(-text.logits(QUERY, "We share")[0])))


def test_tei_embed(server):
    close(post(server, "/embed", inputs="sea", normalize=False).json, [text.states("sea").mean(0)])
    reply = post(server, "/embed", inputs=[LONG], truncation_direction="Left")
    close(reply.json, [embedding(LONG, direction="left")])
    reply = post(server, "/embed", inputs=["a", LONG], truncate=False)
    assert (reply.status, reply.json["error_type"]) == (422, "Validation")
    assert "index 1 has more than the model's 24 tokens" in reply.json["error"]
    assert post(server, "/embed", inputs=[])[:2] == (
        400,
        {"error": "'inputs' is an empty list", "error_type": "Empty"},
    )


def test_tei_rerank(server):
    reply = post(server, "/rerank", query=QUERY, texts=DOCUMENTS, raw_scores=True, return_text=True)
    assert [(x["index"], x["text"]) for x in reply.json] == [(i, DOCUMENTS[i]) for i in BEST_FIRST]
    close([each["score"] for each in reply.json], LOGITS[BEST_FIRST])


def test_tei_predict_tells_a_pair_from_a_batch(server):
    def scores(reply):
        assert reply == sorted(reply, key=lambda each: -each["score"])
        return [each["score"] for each in sorted(reply, key=lambda each: each["label"])]

    def predict(inputs, **more):
        return post(server, "/predict", inputs=inputs, raw_scores=True, **more).json

    close(scores(predict("the sea")), text.logits("the sea"))
    close(scores(predict(["the", "sea"])), text.logits("the", "sea"))
    batch = predict([["the"], ["the", "sea"]])
    close([*map(scores, batch)], [text.logits("the"), text.logits("the", "sea")])
    close(scores(predict([QUERY, DOCUMENTS[0]], model="reranker")), LOGITS[:1])
    assert "more than a pair" in predict(["a", "b", "c"])["error"]


def test_tei_tokenize_and_info_need_a_name_among_several(server):
    assert "any of 'classifier', 'embedder', 'reranker'" in post(server, "/info").json["error"]
    info = post(server, "/info?model=embedder").json
    assert (info["model_type"], info["max_input_length"]) == (
        {"embedding": {"pooling": "mean"}},
        24,
    )
    [tokens] = post(server, "/tokenize", model="embedder", inputs="天 Trains").json
    assert [tuple(token.values())[1:] for token in tokens] == [
        ("[CLS]", True, None, None),
        ("天", False, 0, 3),
        ("Trains"[:5], False, 4, 9),
        ("s", False, 9, 10),
        ("[SEP]", True, None, None),
    ]
    assert post(server, "/health").status == 200


def test_huggingface_hub(server):
    for path in ("/embed", "/?model=embedder"):
        found = InferenceClient(server.url + path).feature_extraction("the sea")
        close(found, [embedding("the sea")])
    likeness = InferenceClient(server.url).sentence_similarity("sea", ["sea", "train"])
    close(likeness, [1, embedding("sea") @ embedding("train")])
    labels = InferenceClient(f"{server.url}/?model=classifier").text_classification("sea", top_k=2)
    assert [each.label for each in labels] == [
        "abc"[i] for i in np.argsort(-text.logits("sea"))[:2]
    ]


def test_requests_and_refusals_are_counted_once(server):
    def counts():
        labels = {"model": "embedder", "api": "embeddings"}
        statuses = ("OK", "INVALID_ARGUMENT")
        return [metric(server, "carpool_requests_total", status=s, **labels) for s in statuses]

    before = counts()
    for given in (SENTENCES * 4, ""):
        post(server, "/v1/embeddings", input=given)
    assert np.subtract(counts(), before).tolist() == [1, 1]


def test_the_banners_examples_run(server):
    for version in server.registry.served_versions():
        _, command = example_call([version], server.url)
        output = subprocess.check_output(command, shell=True, text=True)
        assert '"embedding":[' in output or 'score":0.' in output


def test_tokens_are_asked_for_in_the_clients_terms(tmp_path):
    (tokens := tmp_path / "tokens").write_text(key := "k" * 32)
    with serving(repository(tmp_path / "m"), auth={"tokens_file": str(tokens)}) as server:

        def embed(api_key):
            with openai.OpenAI(base_url=f"http://{server.http_address}/v1", api_key=api_key) as c:
                return c.embeddings.create(model="m", input="a").data[0].embedding

        close(embed(key), embedding("a"))
        with pytest.raises(openai.AuthenticationError) as raised:
            embed("wrong")
        assert raised.value.code == "invalid_api_key"


@pytest.mark.parametrize("function", ["none", "sigmoid", "softmax"])
def test_a_classifiers_function_can_be_chosen(server, function):
    client, x = InferenceClient(f"{server.url}?model=classifier"), text.logits("Thank you!")
    wanted = {"none": x, "sigmoid": 1 / (1 + np.exp(-x)), "softmax": np.exp(x) / np.exp(x).sum()}
    found = client.text_classification("Thank you!", function_to_apply=function)
    close([each.score for each in sorted(found, key=lambda each: each.label)], wanted[function])


def test_a_base_url_without_v1_serves_embeddings_too(server):
    with openai.OpenAI(base_url=server.url, api_key="none") as client:
        close(
            client.embeddings.create(model="embedder", input="a").data[0].embedding, embedding("a")
        )


def test_a_model_that_has_gone_to_sleep_is_listed_and_wakes(tmp_path):
    toml = "[text]\n[versions]\nload = 'on_demand'\nidle_unload_s = 600"
    with serving(repository(tmp_path / "m", toml=toml)) as server:
        for _ in range(2):
            close(post(server, "/embed", inputs="a").json, [embedding("a")])
            eventually(lambda: is_put_to_sleep(server))
            assert [each["id"] for each in post(server, "/v1/models").json["data"]] == ["m"]


def is_put_to_sleep(server):
    server.manager.unload_idle_versions(time.monotonic() + 601)
    return isinstance(server.registry.resolve("m"), SleepingVersion)


def split(model, default, canary):
    labels, traffic = f"{{a = {default}, b = {canary}}}", "{a = 60, b = 40}"
    (model / "carpool.toml").write_text(
        f"[text]\n[versions]\nlabels = {labels}\ntraffic = {traffic}"
    )
    return serving(model)


def test_in_a_rollout_each_version_is_read_by_its_own_activation(tmp_path):
    for number, activation in ((1, "torch.nn.Identity"), (2, "torch.nn.Sigmoid")):
        folder = repository(tmp_path / "m" / str(number), labels=["score"], toml="")
        text.write(folder / "config_sentence_transformers.json", {"activation_fn": activation})
    with split(tmp_path / "m", 1, 2) as server:
        replies = [post(server, "/rerank", query=QUERY, texts=DOCUMENTS[:1]) for _ in range(20)]
    assert {reply.headers[VERSION] for reply in replies} == {"1", "2"}
    close([reply.json[0]["score"] for reply in replies], [SCORES[0]] * 20)


@pytest.mark.parametrize("field", [{"dimensions": 6}, {"truncate": False}], ids=str)
def test_in_a_rollout_a_smaller_version_refuses_what_it_cannot_give(tmp_path, field):
    repository(tmp_path / "m" / "1", toml="")
    small = repository(tmp_path / "m" / "2", steps=["Pooling", "Dense"], toml="")
    text.write(small / "sentence_bert_config.json", {"max_seq_length": 6})
    with split(tmp_path / "m", 1, 2) as server:
        replies = [post(server, "/v1/embeddings", input=SENTENCES[0], **field) for _ in range(20)]
    assert {reply.status for reply in replies} == {200, 400}
    assert {reply.headers[VERSION] for reply in replies if reply.status == 200} == {"1"}
