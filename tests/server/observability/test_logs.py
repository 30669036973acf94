"""The log of a real server process, whose caller and model both try to add a line to it."""

import json
import logging
import os
import re

import grpc
import pytest

from carpool_protos.v1.inference_pb2_grpc import InferenceStub
from carpool_server.observability.logs import JsonFormatter, PlainFormatter
from support.command_line import carpool
from support.kserve import python_model
from support.scripted import refusal, request
from support.servers import server_process

BREAKS = ("\n", "\r", "\r\n", "\x0b", "\x85", "\u2028", "\x1b[1G")
LINES = ("2030-01-01T00:00:00.000Z ERROR forged", '{"level": "error", "message": "forged"}')
FORGERY = "".join(f"{start}{line}" for start in BREAKS for line in LINES) + "\n"

FORGER = f"""
import logging, threading, warnings
from carpool_server import TensorSpec

def forge(*_):
    raise ValueError({FORGERY!r})

class Litter:
    __del__ = forge

class Model:
    inputs = outputs = {{"x": TensorSpec("float32", (None,))}}

    def run(self, x):
        if x[0] == 7 and {{meddles}}:
            logging.getLogger("mine").warning({FORGERY!r})
            warnings.warn({FORGERY!r})
            Litter()
            thread = threading.Thread(target=forge)
            thread.start()
            thread.join()
        return forge() if x[0] == 7 else {{"x": x}}
"""


def log_of_forgers(folder, *flags, **environment):
    apart = python_model(folder / "apart", FORGER.replace("{meddles}", "False"))
    (apart / "carpool.toml").write_text('execution = {isolation = "process", instances = 1}')
    python_model(folder / "inside", FORGER.replace("{meddles}", "True"))
    python_model(folder / "broken", f"raise ValueError({FORGERY!r})")
    arguments = ("serve", folder, "--port", 0, "--http-port", 0, *flags)
    with (
        (folder / "log").open("wb") as log,
        server_process(*arguments, stderr=log, env=os.environ | environment) as server,
        grpc.insecure_channel(server.grpc_address) as channel,
    ):
        for model in ("apart", "inside", FORGERY):
            refusal(InferenceStub(channel).Run, request(7, model=model, id=FORGERY[:100]))
    assert not any(line.startswith(LINES) for line in server.banner.splitlines())
    text = (folder / "log").read_bytes().decode()
    assert text.replace("\n", "").isprintable()
    return text.splitlines()


def test_plain(tmp_path):
    lines = log_of_forgers(tmp_path, "--log-level", "DEBUG")
    entries = [line for line in lines if not line.startswith("  | ")]
    assert all(re.match(r"\S+Z (DEBUG|INFO|WARNING|ERROR) (?!forged)", line) for line in entries)
    failures = [line for line in entries if line.endswith(f" request_id={FORGERY[:100]!r}")]
    assert [line.split()[1] for line in failures] == ["WARNING", "WARNING", "DEBUG"]
    assert sum(line.endswith("in forge") for line in lines) == 4


def test_json(tmp_path):
    entries = list(map(json.loads, log_of_forgers(tmp_path, CARPOOL_LOG_FORMAT="json")))
    assert all(entry["message"] != "forged" for entry in entries)
    failures = [entry for entry in entries if "request_id" in entry]
    assert [(e["level"], e["model"], e["version"], e["api"], e["status"]) for e in failures] == [
        ("warning", model, 1, "Run", "INTERNAL") for model in ("apart", "inside")
    ]
    assert all(e["request_id"] == FORGERY[:100] and "in forge" in e["exception"] for e in failures)
    assert {"mine", "py.warnings"} < {entry["logger"] for entry in entries}


@pytest.mark.parametrize("command", [("serve", "."), ("tf-serving", "--model_base_path=/none")])
def test_an_unknown_format_is_refused_by_name(command):
    done = carpool(*command, "--log-format", "xml")
    assert done.exit_code
    assert "expected 'plain' or 'json', got 'xml'" in done.stderr


def record(message, *arguments):
    return logging.makeLogRecord(
        {"msg": message, "args": arguments, "levelname": "INFO", "name": "n", "created": 86400.5}
    )


def test_the_two_formats():
    said = record("%s\ntwo\t\ud800", "é")
    said.request_id = "r'1"
    assert PlainFormatter().format(said) == (
        '1970-01-02T00:00:00.500Z INFO é\n  | two\\t\\ud800 request_id="r\'1"'
    )
    assert json.loads(JsonFormatter().format(said)) == {
        "time": "1970-01-02T00:00:00.500Z",
        "level": "info",
        "logger": "n",
        "message": "é\ntwo\t\ud800",
        "request_id": "r'1",
    }


def test_a_long_message_keeps_both_ends():
    message = json.loads(JsonFormatter().format(record("a" * 5000 + "z" * 5000)))["message"]
    assert message == "a" * 4000 + " [2000 characters left out] " + "z" * 4000


def test_a_message_that_cannot_be_formatted_is_still_an_entry():
    assert "INFO '%d' could not be formatted: TypeError" in PlainFormatter().format(
        record("%d", "")
    )
