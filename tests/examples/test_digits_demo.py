import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parents[2] / "examples/digits/demo.py"


def test_the_demo_gives_the_same_answers_with_batching_off_and_on():
    command = [sys.executable, DEMO, "--requests", "800"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    off, on = (line.split() for line in printed.splitlines() if line.startswith("batching-"))
    assert (off[0], off[2], off[4]) == ("batching-off", "1.0", "98.0%")
    assert (on[0], on[4]) == ("batching-on", "98.0%")
    assert float(on[2]) > 1
