"""The library's page and its example run as they are written."""

import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_pages_code_runs_from_top_to_bottom():
    page = (ROOT / "docs/reference/library.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert blocks
    assert all("assert " in block for block in blocks)
    exec("\n".join(blocks), {})


def test_the_example_answers_all_but_its_bad_request(capsys):
    runpy.run_path(str(ROOT / "examples/batch_in_process.py"), run_name="__main__")
    assert capsys.readouterr().out.splitlines()[:2] == [
        "request 7 failed with INVALID_ARGUMENT: x holds a NaN",
        "499 requests got the answer that they would get alone",
    ]
