"""Fuzzes the decoders, each in a process of its own, and exits with 1 if any of them failed.

Corpora, logs and failing inputs go to build/fuzzing/NAME, and the next run goes on from them.
"""

import argparse
import importlib
import itertools
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import atheris

from fuzz.targets import NAMES

RESULTS = Path("build/fuzzing")
CRATE = Path("server/front")
IN_THE_CRATE = sorted(f"front_{file.stem}" for file in CRATE.glob("fuzz/fuzz_targets/*.rs"))
# A sanitizer has nothing to find in safe Rust, and would need a nightly compiler.
CARGO_FLAGS = ["--sanitizer=none", "--codegen-units=16"]
MOST_SECONDS_PER_INPUT = 20
PACKAGES = ["carpool_batching", "carpool_protos", "carpool_server"]
# Instrumenting a module is slow, so these are the ones that decode.
DECODERS = re.compile(
    r"carpool_server\.(protocols|common\.json_|dropin\.tf_serving\.(model_config|warmup))"
    r"|carpool_server\.backends\.(onnx\.(external|file)|protobuf_wire|text\.repository)"
    r"|carpool_server\.observability\.tracing\.sampling"
    r"|carpool_batching\.core\.(casting|dtypes|layout)|carpool_protos\.(wire|credentials)"
)


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    known = [*NAMES, *IN_THE_CRATE]
    parser.add_argument("names", nargs="*", default=known, help=f"some of {', '.join(known)}")
    parser.add_argument(
        "--seconds", type=int, default=600, help="for each: of CPU time, or by the clock for Rust"
    )
    parser.add_argument("--memory-mb", type=int, default=1024, help="for each process")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"there is no target {min(unknown)!r}; choose from {', '.join(known)}")
    in_rust = [name for name in options.names if name in IN_THE_CRATE]
    in_python = [name for name in options.names if name in NAMES]
    if in_rust:
        subprocess.run(["cargo", "fuzz", "build", *CARGO_FLAGS], cwd=CRATE, check=True)
    with atheris.instrument_imports(PACKAGES, other_modules()):
        targets = {name: importlib.import_module(f"fuzz.targets.{name}") for name in in_python}
    forked = multiprocessing.get_context("fork").Process
    runs = {name: forked(target=fuzz, args=(name, targets[name], options)) for name in targets}
    runs |= {name: forked(target=fuzz_in_rust, args=(name, options)) for name in in_rust}
    for run in runs.values():
        run.start()
    for name, run in runs.items():
        run.join()
        print(
            f"{name}: {'FAILED' if run.exitcode else 'passed'}, {summary(RESULTS / name / 'log')}"
        )
    return int(any(run.exitcode for run in runs.values()))


def other_modules():
    files = (file.with_suffix("").parts[1:] for file in Path().glob("[bps]*/carpool_*/**/*.py"))
    names = (".".join(parts).removesuffix(".__init__") for parts in files)
    return [name for name in names if not DECODERS.match(name)]


def prepare(name, options):
    """Sends this process's output to the log, and returns the corpus and libFuzzer's flags."""
    folder = (RESULTS / name).resolve()
    (corpus := folder / "corpus").mkdir(parents=True, exist_ok=True)
    with (folder / "log").open("w") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    flags = [
        f"-rss_limit_mb={options.memory_mb}",
        f"-artifact_prefix={folder}/",
        "-max_len=4096",
    ]
    if name.endswith(("_rest", "json_templates")):
        flags.append("-dict=fuzz/json.dict")
    return corpus, flags


def fuzz_in_rust(name, options):
    corpus, flags = prepare(name, options)
    flags += [f"-max_total_time={options.seconds}", f"-timeout={MOST_SECONDS_PER_INPUT}"]
    command = ["cargo", "fuzz", "run", *CARGO_FLAGS, name, corpus, "--", *flags]
    sys.exit(subprocess.run(command, cwd=CRATE).returncode)


def fuzz(name, target, options):
    corpus, flags = prepare(name, options)
    for number, seed in enumerate(target.SEEDS):
        (corpus / f"seed-{number}").write_bytes(seed)

    # libFuzzer's own limits go by the wall clock, which says little where targets share cores.
    def check(data):
        if time.process_time() > options.seconds:
            print(f"#{next(inputs)} inputs in all", flush=True)
            os._exit(0)
        next(inputs)
        signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS_PER_INPUT)
        target.check(data)

    def give_up(*_):
        raise TimeoutError(f"one input took more than {MOST_SECONDS_PER_INPUT} s of CPU time")

    inputs = itertools.count()
    signal.signal(signal.SIGPROF, give_up)
    atheris.Setup([name, str(corpus), *flags, "-timeout=86400"], check)
    atheris.Fuzz()


def summary(log):
    text = log.read_text(errors="replace")
    runs, edges = ([0, *re.findall(count, text)][-1] for count in (r"(?m)^#(\d+)", r"cov: (\d+)"))
    return f"{int(runs):,} inputs, {edges} edges covered; see {log}"


if __name__ == "__main__":
    sys.exit(main())
