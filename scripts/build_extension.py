"""Builds the compiled transport with cargo. Run as a script, it puts it in the checkout.

It runs before anything is installed, so it imports only the standard library.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CRATE = ROOT / "server/front"
IN_A_WHEEL = "carpool_server/transports/compiled/_front.abi3.so"
IN_THE_CHECKOUT = ROOT / "server" / IN_A_WHEEL


class BuildError(Exception):
    def __init__(self, cause: str) -> None:
        super().__init__(f"The compiled transport was not built, because {cause}")


def build() -> Path:
    """Returns the library, in cargo's target folder. Raises `BuildError`."""
    if not shutil.which("cargo"):
        raise BuildError("there is no cargo on the PATH. Install Rust from https://rustup.rs")
    command = ["cargo", "build", "--release", "--locked", "--features", "python"]
    command.append("--message-format=json-render-diagnostics")
    # The stable ABI needs no interpreter, and so one build serves every environment.
    env = {"CARGO_TARGET_DIR": str(ROOT / "build/front"), **os.environ, "PYO3_NO_PYTHON": "1"}
    try:
        cargo = subprocess.run(command, cwd=CRATE, env=env, stdout=subprocess.PIPE)
    except OSError as error:
        raise BuildError(f"cargo did not start: {error}") from None
    if cargo.returncode:
        oldest = tomllib.loads((CRATE / "Cargo.toml").read_text())["package"]["rust-version"]
        raise BuildError(
            f"cargo failed, as it says above. It needs Rust {oldest} or newer (`rustup update`), "
            "a C compiler, and a way to fetch crates"
        )
    messages = [json.loads(line) for line in cargo.stdout.splitlines() if line.startswith(b"{")]
    files = [file for message in messages for file in message.get("filenames", ())]
    library = next(Path(f) for f in files if re.search(r"carpool_front\.(so|dylib|dll)$", f))
    # Cargo may build for another processor than Python's, as it does under Rosetta.
    load = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).PyInit__front"
    if subprocess.run([sys.executable, "-c", load, library]).returncode:
        raise BuildError("this Python cannot load what cargo made")
    return library


def build_in_the_checkout() -> None:
    # One from older source must not outlive a failure, and writing into a file that a running
    # server has mapped would crash that server.
    IN_THE_CHECKOUT.unlink(missing_ok=True)
    shutil.copy(build(), IN_THE_CHECKOUT)


if __name__ == "__main__":
    try:
        build_in_the_checkout()
    except BuildError as error:
        sys.exit(str(error))
