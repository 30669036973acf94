"""A forked child answers or raises at once. Each case runs in a parent process of its own."""

import subprocess
import sys

import pytest

from support.scripted import HOLD
from support.sessions import PATIENCE

PRELUDE = """
import asyncio, os, signal, sys, threading
from carpool_client import AsyncClient, CarpoolError, Client

address, X = sys.argv[1], {"x": [1]}

def in_child(*calls):
    for _ in range(10):
        if not (pid := os.fork()):
            signal.alarm(30)
            print(*map(outcome, calls), sep="\\n", flush=True)
            os._exit(0)
        # gRPC's own fork handler may crash a child that is forked just as a reply arrives.
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if -code not in (signal.SIGABRT, signal.SIGSEGV):
            break
    assert code == 0, code

def outcome(call):
    try:
        return call()
    except CarpoolError as error:
        return "refused" if '"spawn"' in error.message else error
"""
CASES = {
    "idle": (
        """
client = Client(address)
list(client.map("m", [X]))
in_child(lambda: client.run("m", X)["y"], lambda: Client(address).run("m", X)["y"])
""",
        "[2.] [2.]",
    ),
    "map": (
        """
client = Client(address)
results = client.map("m", [X] * 100)
next(results)
in_child(lambda: next(results), lambda: list(results), results.close, client.list_models)
print(len(list(results)))
""",
        "refused [] None refused 99",
    ),
    "asyncio": (
        """
async def start():
    client = AsyncClient(address)
    results = client.map("m", [X] * 100)
    await anext(results)
    await client.list_models()
    return client, results

async def drain():
    return [each async for each in results]

client, results = (loop := asyncio.new_event_loop()).run_until_complete(start())
calls = (lambda: client.run("m", X), drain, drain, results.aclose, client.close, start)
in_child(*(lambda call=call: asyncio.run(call()) for call in calls))
print(len(loop.run_until_complete(drain())))
""",
        "refused refused [] None None refused 99",
    ),
}


def start(scripted, code):
    command = [sys.executable, "-c", PRELUDE + code, scripted.address]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize("case", CASES)
def test_what_a_child_inherits(scripted, case):
    code, expected = CASES[case]
    with start(scripted, code) as parent:
        assert parent.communicate(timeout=PATIENCE)[0].split() == expected.split()


def test_a_fork_during_another_threads_call(scripted):
    code = f"""
client = Client(address)
thread = threading.Thread(target=lambda: print(client.run("m", dict(x=[{HOLD}]))["y"]))
thread.start()
input()
in_child(lambda: client.run("m", X), lambda: client.map("m", [X]), Client, client.close)
thread.join()
"""
    with start(scripted, code) as parent:
        scripted.script.wait_until_held()
        print(file=parent.stdin, flush=True)
        told = [parent.stdout.readline().strip() for _ in range(4)]
        scripted.script.release()
        assert told == ["refused", "refused", "refused", "None"]
        assert parent.communicate(timeout=PATIENCE)[0] == "[-2.]\n"
