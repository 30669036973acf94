import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np

from support.servers import carpool_command, server_process

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()


def test_the_first_screen_works_as_written():
    serve = shlex.split(re.search(r"^carpool (serve .*)$", README, re.MULTILINE)[1])
    program = re.search(r"```python\n(.*?)```", README, re.DOTALL)[1]
    with server_process(*serve, "--port=0", "--http-port=0", cwd=ROOT) as server:
        command = [sys.executable, "-c", program.replace("localhost:8500", server.grpc_address)]
        printed = subprocess.check_output(command, cwd=ROOT, text=True)
        bench = re.search(r"`carpool (bench .*?)`", README)[1].split()
        options = [f"--server={server.grpc_address}", "--seconds=0.1", "--concurrency=2", "--json"]
        report = json.loads(subprocess.check_output(carpool_command(*bench, *options)))
    assert report["model"] == "digits"
    assert printed == f"{np.load(ROOT / 'examples/digits/labels.npy')[:3]} 3\n"


def test_every_link_between_pages_leads_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")]
    links = [
        page.parent / target
        for page in pages
        for target in re.findall(r"\]\((?!https?:)([^)#\s]+)", page.read_text())
    ]
    assert len(links) > 30
    assert [link for link in links if not link.exists()] == []
