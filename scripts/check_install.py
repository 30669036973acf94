"""Installs Carpool as a user would, from a wheel and from git, and runs the main job with each.

Both happen in a temporary folder, so that nothing can come from the checkout by accident. The git
install sees only what is committed.
"""

import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = {"carpool_batching", "carpool_client", "carpool_protos", "carpool_server"}

PYTHON_MODEL = """
from carpool_server import TensorSpec

class Model:
    inputs = {"x": TensorSpec("float32", (None, 2))}
    outputs = {"y": TensorSpec("float32", (None, 2))}

    def run(self, x):
        return {"y": x / 2 + 2}
"""

CALLER = """
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from carpool_client import Client

pixels, labels = np.load("digits/samples.npz")["pixels"], np.load("digits/labels.npy")
with Client(sys.argv[1]) as client, ThreadPoolExecutor(32) as callers:
    answers = list(callers.map(lambda row: client.run("digits", {"pixels": [row]}), pixels))
    assert client.run("half", {"x": [[2, 4]]})["y"].tolist() == [[3, 4]]
accuracy = np.mean([answer["label"][0] for answer in answers] == labels)
largest = max(answer.metadata.batch_size for answer in answers)
print(f"accuracy {accuracy:.3f}, largest batch {largest}")
assert accuracy > 0.95 and largest > 1
"""


def check_contents(wheel: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        tops = {name.partition("/")[0] for name in archive.namelist()}
    if (found := {top for top in tops if not top.endswith(".dist-info")}) != PACKAGES:
        sys.exit(f"the wheel has {sorted(found)} at its top, expected {sorted(PACKAGES)}")


def check(requirement: str, folder: Path) -> None:
    subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
    python = folder / "env/bin/python"
    install = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check", requirement]
    subprocess.run([python, *install], cwd=folder, check=True)
    shutil.copytree(ROOT / "examples/digits", folder / "digits")
    (folder / "half.py").write_text(PYTHON_MODEL)
    serve = ["serve", "digits/model.onnx", "half.py", "--port", "0", "--http-port", "0"]
    command = [folder / "env/bin/carpool", *serve, "--batch-timeout-ms", "20"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
        try:
            found = filter(None, (re.search(r"gRPC on (\S+)", line) for line in server.stdout))
            address = next(found)[1]
            subprocess.run([python, "-c", CALLER, address], cwd=folder, check=True, timeout=120)
        finally:
            server.terminate()
            server.communicate()
    if server.returncode:
        sys.exit(f"the server exited with {server.returncode}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([sys.executable, "-m", "build", "--outdir", scratch, ROOT], check=True)
        wheel = next(Path(scratch).glob("*.whl"))
        check_contents(wheel)
        for name, requirement in {"wheel": str(wheel), "git": f"git+{ROOT.as_uri()}"}.items():
            print(f"Installing from {name}", flush=True)
            check(requirement, Path(scratch, name))
