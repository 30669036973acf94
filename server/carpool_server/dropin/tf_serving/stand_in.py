"""What `carpool tf-serving` adds to a server: TF Serving's start, warm-up and followed config."""

import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from aiohttp import web
from prometheus_client import CollectorRegistry

from carpool_batching import SessionError
from carpool_server.backends import LoadError
from carpool_server.dropin.tf_serving.batching import with_version_file
from carpool_server.dropin.tf_serving.files import file_at, read_model_config
from carpool_server.dropin.tf_serving.metrics import TfMetrics
from carpool_server.dropin.tf_serving.model_config import Reloader, why_unavailable
from carpool_server.dropin.tf_serving.setup import Setup
from carpool_server.dropin.tf_serving.warmup import WARMUP_FILE, replay_records
from carpool_server.models.manager import LoadHooks, ModelManager
from carpool_server.observability.routes import metrics_page
from carpool_server.protocols import tf_serving
from carpool_server.serving.gateway import Gateway
from carpool_server.serving.registry import Registry, State
from carpool_server.serving.served import ServedVersion
from carpool_server.settings import ModelSettings, SettingsError
from carpool_server.transports.calls import Endpoints

logger = logging.getLogger(__name__)

_LOOK_AGAIN_SECONDS = 0.05


class StandIn:
    """A part of a `Server`, which calls `join` first, and the rest as it starts and stops."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.hooks = LoadHooks(self._version_settings, self._before_publish)
        self._flags = setup.flags
        self._stopping = threading.Event()

    def join(self, manager: ModelManager, registry: Registry, metrics: CollectorRegistry) -> None:
        self._manager, self._registry, self._metrics = manager, registry, metrics
        setup = self.setup
        self._tf_metrics = TfMetrics(registry) if setup.metrics_path else None
        if self._tf_metrics:
            metrics.register(self._tf_metrics)
        self._reloader = Reloader(
            manager,
            registry,
            setup.reload_roots,
            setup.by_name,
            allow_unavailable_labels=self._flags.allow_version_labels_for_unavailable_models,
        )
        self._reloader.applied = setup.listed

    def endpoints(self, gateway: Gateway) -> Endpoints:
        options = tf_serving.Options(
            max_request_bytes=self.setup.settings.max_request_bytes,
            as_tensor_content=self._flags.enable_serialization_as_tensor_content,
            check_method_names=self._flags.enable_signature_method_name_check,
            rest_timeout_s=self.setup.rest_timeout_s,
            allow_cors=self._flags.rest_api_enable_cors_support,
            metrics=self._tf_metrics,
        )
        path = self.setup.metrics_path
        page = [web.get(path, metrics_page(self._metrics))] if path else []
        api = tf_serving.endpoints(gateway, self._reloader.handle_request, options)
        return Endpoints.union([Endpoints(http=page), api])

    def start(self, open_ports: Callable[[], None]) -> None:
        """Blocks the main thread until every model is served, so an open port means ready."""
        try:
            with _signals_interrupt():
                self._manager.start()
                self._wait_for_models()
            open_ports()
        except BaseException:
            self._manager.close(timeout=0)
            raise
        if self._flags.model_config_file and self._flags.model_config_file_poll_wait_seconds > 0:
            threading.Thread(target=self._follow_config, name="carpool-config", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    def _wait_for_models(self) -> None:
        """A failed model has as long as TF Serving's retries would take for its files to change."""
        flags, models = self._flags, self.setup.settings.models
        retries = flags.max_num_load_retries
        patience = retries * flags.load_retry_interval_micros / 1e6 if retries >= 0 else math.inf
        give_up_at, told = math.inf, ""
        while True:
            self._manager.settle()
            missing = [(n, why) for n in models if (why := why_unavailable(self._registry, n))]
            if not missing:
                break
            problem = "model {!r} did not become available: {}".format(*missing[0])
            if any(self._has_failed(name) for name, _ in missing):
                give_up_at = min(give_up_at, time.monotonic() + patience)
            if time.monotonic() >= give_up_at or not self.setup.settings.poll_interval_s:
                raise LoadError(problem)
            if problem != told:
                limit = f" up to {patience:g} s" if give_up_at < math.inf else ""
                logger.warning("Waiting%s for files to change, as %s", limit, told := problem)
            time.sleep(_LOOK_AGAIN_SECONDS)
        try:
            self._reloader.check_available(models)
        except SessionError as error:
            raise LoadError(error.message) from None

    def _has_failed(self, name: str) -> bool:
        entry = self._registry.entries.get(name)
        return entry is not None and any(s.state is State.FAILED for s in entry.statuses.values())

    def _follow_config(self) -> None:
        """As in TF Serving, the file also undoes a client's reload."""
        file, told = file_at(self._flags.model_config_file), ""
        interval = min(self._flags.model_config_file_poll_wait_seconds, threading.TIMEOUT_MAX)
        while not self._stopping.wait(interval):
            try:
                if (models := read_model_config(file)) != self._reloader.applied:
                    logger.info("Applying %s", file)
                    self._reloader.apply(models)
                told = ""
            except (SessionError, SettingsError) as error:
                if str(error) != told:
                    logger.error("The model config is not in full effect: %s", told := str(error))

    def _version_settings(self, settings: ModelSettings, folder: Path) -> ModelSettings:
        if self._flags.enable_batching and self._flags.enable_per_model_batching_parameters:
            return with_version_file(settings, folder)
        return settings

    def _before_publish(self, version: ServedVersion, folder: Path) -> None:
        if version.settings.warmup.enabled and (folder / WARMUP_FILE).exists():
            self._warm_up(version, folder)
        if self._tf_metrics:
            version.meters.run_listeners.append(self._tf_metrics.on_run)

    def _warm_up(self, version: ServedVersion, folder: Path) -> None:
        repeats = max(1, self._flags.num_request_iterations_for_warmup)
        started, status = time.monotonic(), "UNKNOWN"
        try:
            replay_records(
                version, folder / WARMUP_FILE, repeats, self.setup.settings.max_request_bytes
            )
            status = "OK"
        except SessionError as error:
            status = error.code.name
            raise
        finally:
            if self._tf_metrics:
                self._tf_metrics.warmed_up(str(folder), status, time.monotonic() - started)


@contextmanager
def _signals_interrupt() -> Iterator[None]:
    """While the ports are closed there is nothing to drain, so a signal ends the wait at once."""
    stopping = (signal.SIGINT, signal.SIGTERM)
    before = {number: signal.signal(number, signal.default_int_handler) for number in stopping}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
