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


def test_the_ten_minute_start_works_as_written(tmp_path):
    page = (ROOT / "docs/start.md").read_text("utf-8")
    commands = {
        words[0]: words for words in map(shlex.split, re.findall(r"^carpool (.*)", page, re.M))
    }
    (program,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    with server_process(*commands["serve"], "--port=0", "--http-port=0", cwd=tmp_path) as server:
        command = [sys.executable, "-c", program.replace("localhost:8500", server.grpc_address)]
        printed = subprocess.check_output(command, cwd=tmp_path, text=True)
        run = carpool_command(*commands["run"], f"--server={server.grpc_address}")
        subprocess.run(run, cwd=tmp_path, check=True)
    labels = np.load(ROOT / "examples/digits/labels.npy")
    assert printed == f"{labels[:3]}\n"
    assert len((tmp_path / "answers.jsonl").read_text().splitlines()) == len(labels)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_link_between_pages_leads_somewhere():
    patterns = ["*.md", "docs/**/*.md", "examples/**/*.md", "deploy/**/*.md"]
    links = [
        (page, link)
        for pattern in patterns
        for page in ROOT.glob(pattern)
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)", prose(page))
    ]
    assert len(links) > 30
    assert [link for link in links if not leads_somewhere(*link)] == []


def test_the_index_lists_every_page():
    docs = ROOT / "docs"
    listed = set(re.findall(r"\]\(([^)#]+)", prose(docs / "README.md")))
    pages = {page.relative_to(docs).as_posix() for page in docs.rglob("*.md")}
    assert pages - listed == {"README.md"}
