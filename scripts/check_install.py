"""Installs Carpool in each way that a user might, and runs the main job with each.

A wheel and a git URL must give the compiled transport. Where cargo cannot work, the install must
succeed all the same. It all happens in a temporary folder, so that nothing can come from the
checkout by accident. The git install sees only what is committed.
"""

import os
import re
import shutil
import subprocess
import sys
import tarfile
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
    if "-cp311-abi3-" not in wheel.name:
        sys.exit(f"{wheel.name} is not for the stable ABI")


def check(title: str, folder: Path, transport: str, *requirement: str, **env: str) -> None:
    print(f"Installing {title}", flush=True)
    python = folder / "env/bin/python"
    pip = [python, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    if python.exists():
        subprocess.run([*pip, "uninstall", "--yes", "carpool-serving"], check=True)
    else:
        subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
        shutil.copytree(ROOT / "examples/digits", folder / "digits")
        (folder / "half.py").write_text(PYTHON_MODEL)
    subprocess.run([*pip, "install", *requirement], cwd=folder, env=os.environ | env, check=True)
    said = serve_and_call(folder)
    if f"\nThe transport is {transport}\n" not in said:
        sys.exit(f"the transport should be {transport}, but the server said:\n{said}")
    if transport == "python" and "rustup.rs" not in said:
        sys.exit(f"the server does not say how to get the compiled transport:\n{said}")


def serve_and_call(folder: Path) -> str:
    """Returns what the server printed and logged as it started."""
    serve = ["serve", "digits/model.onnx", "half.py", "--port", "0", "--http-port", "0"]
    command = [folder / "env/bin/carpool", *serve, "--batch-timeout-ms", "20"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=folder, **output) as server:
        try:
            said = ""
            while not (found := re.search(r"^gRPC on (\S+)", said, re.MULTILINE)):
                said += server.stdout.readline() or sys.exit(f"the server did not start:\n{said}")
            call = [folder / "env/bin/python", "-c", CALLER, found[1]]
            subprocess.run(call, cwd=folder, check=True, timeout=120)
        finally:
            server.terminate()
            rest, _ = server.communicate()
    if server.returncode:
        sys.exit(f"the server exited with {server.returncode}:\n{rest}")
    return said


def path_without_cargo() -> str:
    return os.pathsep.join(f for f in os.get_exec_path() if not shutil.which("cargo", path=f))


def main(scratch: Path) -> None:
    os.environ.pop("PYTHONPATH", None)
    # A copy, because cargo goes by files' times, and would take what it built from the commit for
    # a build of the checkout.
    built = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "build/front"))
    shutil.copytree(built / "release", scratch / "target/release")
    os.environ["CARGO_TARGET_DIR"] = str(scratch / "target")

    # This makes an sdist, and the wheel from that.
    subprocess.run([sys.executable, "-m", "build", "--outdir", scratch, ROOT], check=True)
    wheel, sdist = next(scratch.glob("*.whl")), next(scratch.glob("*.tar.gz"))
    check_contents(wheel)
    with tarfile.open(sdist) as archive:
        archive.extractall(scratch, filter="data")
    source = scratch / sdist.name.removesuffix(".tar.gz")
    first, second, no_cargo = scratch / "first", scratch / "second", path_without_cargo()

    check("a wheel, with no cargo", first, "compiled", str(wheel), PATH=no_cargo)
    check("in place", first, "compiled", "--editable", str(source))
    # That has left an extension in the source, which the next installs must not pick up.
    check("a folder, with no cargo", first, "python", str(source), PATH=no_cargo)
    no_crates = {"CARGO_HOME": str(scratch / "empty"), "CARGO_NET_OFFLINE": "true"}
    check("an sdist, with no crates", first, "python", "--no-cache-dir", str(sdist), **no_crates)
    manifest = source / "server/front/Cargo.toml"
    manifest.write_text(re.sub(r'(rust-version = ").*"', r'\g<1>1.999"', manifest.read_text()))
    check("in place, with too old a cargo", first, "python", "--editable", str(source))
    check("from git", second, "compiled", f"git+{ROOT.as_uri()}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
