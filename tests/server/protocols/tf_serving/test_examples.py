"""Classify, Regress and MultiInference."""

from dataclasses import replace

import grpc
import pytest

from carpool_server.protocols.tf_serving import messages as pb
from carpool_server.serving.registry import ModelEntry
from support.scripted import refusal
from support.servers import serving
from support.tf_serving import example, example_model, examples, spec, stub_for

Status = grpc.StatusCode
CLASSIFY, REGRESS = "tensorflow/serving/classify", "tensorflow/serving/regress"


def classes(result):
    return [[(c.label, c.score) for c in row.classes] for row in result.classifications]


def values(result):
    return [regression.value for regression in result.regressions]


def multi(*tasks, model="both", given=None):
    listed = [{"model_spec": spec(model, signature_name=s), "method_name": m} for s, m in tasks]
    return pb.MultiInferenceRequest(tasks=listed, input=given or examples(2, 4))


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("classifier", [[("cat", 3), ("dög", -3)], [("cat", 4), ("dög", -4)]]),
        ("labeller", [[("cat", 0), ("dög", 0)]] * 2),
        ("scorer", [[("", 3)], [("", 4)]]),
    ],
)
def test_classify(stub, model, expected):
    reply = stub.Classify(pb.ClassificationRequest(model_spec=spec(model), input=examples(2, 4)))
    assert classes(reply.result) == expected
    assert reply.model_spec == pb.ModelSpec(**spec(model, 1, signature_name="serving_default"))


def test_regress_with_a_context(stub):
    given = {"examples": [example(x=2), example(x=4, z=0)], "context": example(z=10)}
    request = pb.RegressionRequest(
        model_spec=spec("regressor"), input={"example_list_with_context": given}
    )
    assert values(stub.Regress(request).result) == [8, 4]


def test_a_context_cannot_multiply_past_the_limit(stub):
    given = {"examples": [{}] * 2000, "context": example(**{"x" * 1000: 1})}
    request = pb.RegressionRequest(
        model_spec=spec("regressor"), input={"example_list_with_context": given}
    )
    assert refusal(stub.Regress, request)[0] is Status.RESOURCE_EXHAUSTED


@pytest.mark.parametrize(
    ("method", "model", "given", "words"),
    [
        ("Regress", spec("regressor"), examples(), "Input is empty"),
        ("Classify", spec("classifier"), None, "Input is empty"),
        ("Regress", None, examples(1), "Missing ModelSpec"),
        ("Regress", spec("both", signature_name="s"), examples(1), "No signature was found with"),
        ("Regress", spec("classifier"), examples(1), "the output 'outputs'"),
        ("Classify", spec("half"), examples(1), "needs a signature with the input 'inputs'"),
        ("Classify", spec("misshapen"), examples(1), "float32[1], expected float32[1, classes]"),
        ("Regress", spec("misshapen"), examples(1), "float64[1], expected float32[1] or"),
    ],
)
def test_refusals(stub, method, model, given, words):
    payload = pb.RegressionRequest(model_spec=model, input=given).SerializeToString()
    code, text = refusal(stub.raw[method], payload)
    assert code is Status.INVALID_ARGUMENT
    assert words in text


def test_multi_inference_answers_in_the_order_of_its_tasks(stub):
    regressed, classified = stub.MultiInference(multi(("r", REGRESS), ("c", CLASSIFY))).results
    assert values(regressed.regression_result) == [3, 4]
    assert classes(classified.classification_result)[1] == [("cat", 4), ("dög", -4)]
    assert classified.model_spec == pb.ModelSpec(**spec("both", 1, signature_name="c"))


@pytest.mark.parametrize(
    ("request_", "code", "words"),
    [
        (multi(), "INVALID_ARGUMENT", "no tasks"),
        (multi(("r", REGRESS), ("r", REGRESS)), "INVALID_ARGUMENT", "Duplicate evaluation"),
        (multi(("r", "tensorflow/serving/predict")), "UNIMPLEMENTED", "Unsupported signature"),
        (multi(("r", REGRESS), ("s", REGRESS)), "INVALID_ARGUMENT", "signature not found: s"),
        (multi(("r", REGRESS), ("m", CLASSIFY)), "INVALID_ARGUMENT", "output 'scores' is"),
        (multi(("r", REGRESS), given=examples()), "INVALID_ARGUMENT", "Input is empty"),
        (multi(("r", REGRESS), model="m"), "NOT_FOUND", "Latest(m)"),
        (
            pb.MultiInferenceRequest(
                tasks=[*multi(("r", REGRESS)).tasks, *multi(("", REGRESS), model="regressor").tasks]
            ),
            "INVALID_ARGUMENT",
            "the same model",
        ),
    ],
)
def test_multi_inference_refusals(stub, request_, code, words):
    status, text = refusal(stub.MultiInference, request_)
    assert status.name == code
    assert words in text


def test_multi_inference_follows_a_swap_between_look_up_and_queue(tmp_path, monkeypatch):
    model = example_model(tmp_path, "regressor")
    with serving(model, poll_interval_s=0) as server, stub_for(server) as stub:
        registry, resolve = server.registry, server.registry.resolve

        def resolve_then_swap(*arguments):
            monkeypatch.undo()
            old = resolve(*arguments)
            newer = replace(old, number=2)
            registry.publish(ModelEntry(name=old.name, versions={2: newer}, default=2))
            return old

        monkeypatch.setattr(registry, "resolve", resolve_then_swap)
        (result,) = stub.MultiInference(multi(("", REGRESS), model="regressor")).results
    assert (result.model_spec.version.value, values(result.regression_result)) == (2, [3, 4])
