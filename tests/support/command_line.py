"""Calls the `carpool` command in this process, and writes small models for it."""

import os
import textwrap

from typer.testing import CliRunner

from carpool_server.cli import app

ROWS = ("float32", (None, 2))
_SOURCE = """
import time
import numpy as np
from carpool_server import InvalidInput, TensorSpec

class Model:
    inputs = {{name: TensorSpec(*spec) for name, spec in {inputs!r}.items()}}
    outputs = {{name: TensorSpec(*spec) for name, spec in {outputs!r}.items()}}

    def run(self, **feeds):
        x = feeds.get("x")
{body}
"""


def carpool(*arguments, **variables):
    """An exception that would have been a traceback fails the test."""
    env = {name: None for name in os.environ if name.startswith("CARPOOL_")} | variables
    return CliRunner().invoke(app, list(map(str, arguments)), env=env, catch_exceptions=False)


def mistake(result):
    """The one line that a user's mistake gets."""
    assert (result.exit_code, result.stdout) == (1, ""), result.output
    [line] = result.stderr.splitlines()
    assert line.startswith("error: ")
    return line


def python_model(folder, body, inputs=None, outputs=None, toml=""):
    """`body` is that of `run`, and has `x` and `feeds`. It runs in the server's process."""
    folder.mkdir(parents=True)
    source = _SOURCE.format(
        inputs=inputs or {"x": ROWS},
        outputs=outputs or {"y": ROWS},
        body=textwrap.indent(textwrap.dedent(body), " " * 8),
    )
    (folder / "model.py").write_text(source)
    (folder / "carpool.toml").write_text(f'execution.isolation = "thread"\n{toml}')
    return folder
