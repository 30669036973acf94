"""The code in the manual runs as it is written, and prints what its comments say."""

import re
from pathlib import Path

from support.models import half_plus_two
from support.servers import serving

DOCS = Path(__file__).parents[2] / "docs" / "reference"


def programs(page):
    return re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)


def test_the_clients_page(tmp_path, capsys):
    printed = []
    with serving(half_plus_two(tmp_path / "half.onnx", 2)) as server:
        for program in programs("client.md"):
            exec(program.replace("localhost:8500", server.grpc_address), {})
            printed.append(capsys.readouterr().out)
            for claim in re.findall(r"print\(.*  # (.*)", program):
                assert claim.removesuffix("...") in printed[-1]
    assert [len(text.splitlines()) for text in printed] == [1, 3, 4]


def test_the_parallel_maps_page(capsys):
    for program in programs("parallel-map.md"):
        exec(program, {})
    assert capsys.readouterr().out == "[0, 1, 4, 9, 16]\n" * 2
