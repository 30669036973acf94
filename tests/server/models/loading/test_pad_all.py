import numpy as np
import pytest

from support.loading import PythonModel, served

SETTINGS = "batching = { pad_all = true, max_batch_size = 2, batch_timeout_ms = 1000 }"
ANY_LENGTH = ("float32", (None, None))


@pytest.mark.parametrize(
    ("answer", "y", "merged"),
    [
        ("x * 2", ANY_LENGTH, 2),
        ("x.sum(1)", ("float32", (None,)), 2),
        ("x.sum(1, keepdims=True)", ANY_LENGTH, 2),
        ("x.mean(1)", ("float32", (None,)), 1),
    ],
)
def test_lengths_share_a_batch_only_where_no_answer_changes(tmp_path, answer, y, merged):
    model = PythonModel(tmp_path, f"return {{'y': {answer}}}", x=ANY_LENGTH, y=y)
    with served(model.folder, SETTINGS) as m:
        requests = [np.float32([[1, 2, 3]]), np.float32([[4]])]
        for x, outputs in zip(requests, m.run_all([{"x": x} for x in requests]), strict=True):
            assert outputs["y"].tolist() == eval(answer, {"x": x}).tolist()
            assert outputs.metadata.batch_size == merged
        assert m.signature.mode == "batch"
        assert ("They are not padded, because" in m.signature.note) == (merged == 1)
