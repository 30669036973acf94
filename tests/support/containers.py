"""Builds and runs images, with Docker where there is an engine and otherwise with buildah."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from support.programs import ROOT, CommandError, Program, free_ports, run


@dataclass
class Container:
    program: Program
    grpc_address: str
    http_address: str
    execute: Callable[..., str]
    terminate: Callable[[], object]
    """Sends SIGTERM to the server."""

    def stop(self):
        self.terminate()
        return self.program.process.wait(60)


def _terminate_descendant(ancestor, name):
    """Signals the first process of that name below one that we started."""
    for children in Path(f"/proc/{ancestor}/task").glob("*/children"):
        for child in children.read_text().split():
            if Path(f"/proc/{child}/comm").read_text().strip() == name:
                os.kill(int(child), signal.SIGTERM)
            else:
                _terminate_descendant(child, name)


def find_engine():
    with contextlib.suppress(OSError, CommandError):
        run("docker", "version")
        return Docker()
    return Buildah() if shutil.which("buildah") else None


class Engine:
    """`run` returns what a command printed; `serving` starts the image on a read-only root."""

    def built(self, target):
        tag = f"localhost/carpool-test-{target}"
        flags = shlex.split(os.environ.get("BUILD_FLAGS", ""))
        if base := os.environ.get("BASE"):
            flags += ["--build-arg", f"BASE={base}"]
        subprocess.run([*self.build, *flags, "--target", target, "--tag", tag, ROOT], check=True)
        return tag


class Docker(Engine):
    build = ("docker", "build")

    def config(self, image):
        return json.loads(run("docker", "image", "inspect", image))[0]["Config"]

    def run(self, image, program, *arguments, volumes=(), as_root=False):
        flags = [f"--volume={volume}" for volume in volumes] + ["--user=0"] * as_root
        flags += ["--rm", "--read-only", "--tmpfs=/tmp", f"--entrypoint={program}"]
        return run("docker", "run", *flags, image, *arguments)

    @contextlib.contextmanager
    def serving(self, image, models, *arguments, env=()):
        name, (grpc, http) = f"carpool-test-{uuid.uuid4().hex}", free_ports(2)
        flags = [f"--name={name}", "--read-only", "--cap-drop=ALL", f"--volume={models}:/models:ro"]
        flags += [f"--publish=127.0.0.1:{grpc}:8500", f"--publish=127.0.0.1:{http}:8501"]
        flags += [f"--env={variable}" for variable in env]
        try:
            with Program("docker", "run", *flags, image, *arguments) as program:
                yield Container(
                    program,
                    f"127.0.0.1:{grpc}",
                    f"127.0.0.1:{http}",
                    lambda *command: run("docker", "exec", name, *command),
                    lambda: run("docker", "kill", "--signal=TERM", name),
                )
        finally:
            run("docker", "rm", "--force", name)


class Buildah(Engine):
    """Its containers share the host's network, so the server is moved to free loopback ports."""

    # The OCI format has no health check.
    build = ("buildah", "bud", "--format=docker")

    def config(self, image):
        return json.loads(run("buildah", "inspect", "--type=image", image))["Docker"]["config"]

    @contextlib.contextmanager
    def _container(self, image, *flags):
        name = run("buildah", "from", "--pull-never", image).strip()
        try:
            yield ["buildah", "run", *flags, name, "--"]
        finally:
            run("buildah", "rm", name)

    def run(self, image, *command, volumes=(), as_root=False):
        flags = [f"--volume={volume}" for volume in volumes] + ["--user=0"] * as_root
        with self._container(image, *flags) as prefix:
            return run(*prefix, *command)

    @contextlib.contextmanager
    def serving(self, image, models, *arguments, env=()):
        config, (grpc, http) = self.config(image), free_ports(2)
        command = [*config["Entrypoint"], *(arguments or config["Cmd"] or ())]
        if "tf-serving" in image:
            command += [f"--port={grpc}", f"--rest_api_port={http}"]
        env = [*env, "CARPOOL_HOST=127.0.0.1", f"CARPOOL_PORT={grpc}", f"CARPOOL_HTTP_PORT={http}"]
        flags = [f"--env={variable}" for variable in env] + [f"--volume={models}:/models:ro"]
        with tempfile.TemporaryDirectory() as empty:
            # It has no read-only root, so every folder that the user may write to is covered up.
            Path(empty).chmod(0o755)
            writable = ("/tmp", "/var/tmp", "/cache", "/home/carpool")
            flags += [f"--volume={empty}:{folder}:ro" for folder in writable]
            with self._container(image, *flags) as prefix, Program(*prefix, *command) as program:
                yield Container(
                    program,
                    f"127.0.0.1:{grpc}",
                    f"127.0.0.1:{http}",
                    lambda *command: run(*prefix, *command),
                    # buildah itself does not pass the signal on.
                    lambda: _terminate_descendant(program.process.pid, "carpool"),
                )
