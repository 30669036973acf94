"""Generates code from the .proto files. With --check, fails if what is committed differs.

Our own protocol becomes Python modules. Each folder under `foreign/` becomes a descriptor set,
for a private pool: modules would clash with those of the protocol's own packages.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

PROTOS = Path(__file__).resolve().parent.parent / "protos"


def protoc(root: Path, *arguments: object) -> None:
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", *map(str, arguments)]
    subprocess.run(command, cwd=root, env={**os.environ, "PATH": path}, check=True)


def generate(out: Path) -> None:
    plugins = [f"--{plugin}_out={out}" for plugin in ("python", "grpc_python")]
    protoc(PROTOS, *plugins, f"--mypy_out=quiet:{out}", "carpool_protos/v1/inference.proto")
    for folder in sorted(PROTOS.glob("carpool_protos/foreign/*/")):
        if files := sorted(file.relative_to(folder) for file in folder.rglob("*.proto")):
            target = out / folder.relative_to(PROTOS).with_suffix(".binpb")
            target.parent.mkdir(parents=True, exist_ok=True)
            protoc(folder, "--include_imports", f"--descriptor_set_out={target}", *files)


def stale_files() -> list[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        generate(Path(scratch))
        fresh = {
            PROTOS / file.relative_to(scratch): file.read_bytes()
            for file in Path(scratch).rglob("*.*")
        }
    return [file for file, data in fresh.items() if not file.exists() or file.read_bytes() != data]


if __name__ == "__main__":
    if "--check" not in sys.argv:
        generate(PROTOS)
    elif stale := stale_files():
        sys.exit(f"Out of date, run `make generate`: {', '.join(file.name for file in stale)}")
