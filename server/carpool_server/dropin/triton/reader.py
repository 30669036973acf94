"""What the server hands to `models/`, which has no other knowledge of a `config.pbtxt`."""

from contextlib import suppress
from pathlib import Path

from carpool_server.dropin.triton.config import translate_config
from carpool_server.dropin.triton.text import parse_config
from carpool_server.models.discovery.references import TritonReader
from carpool_server.settings import SettingsError

_DAMAGED = (ValueError, RecursionError, SettingsError)


def _label_files(config: Path) -> frozenset[str]:
    with suppress(*_DAMAGED):
        names = (output.label_filename for output in parse_config(config).output)
        return frozenset(name for name in names if name and "\0" not in name)
    return frozenset()


def _warmup_files(config: Path) -> frozenset[str]:
    with suppress(*_DAMAGED):
        parsed = parse_config(config)
        inputs = (x for sample in parsed.model_warmup for x in sample.inputs.values())
        states = (x for state in parsed.sequence_batching.state for x in state.initial_state)
        return frozenset(
            [f"warmup/{x.input_data_file}" for x in inputs if x.input_data_file]
            + [f"initial_state/{x.data_file}" for x in states if x.data_file]
        )
    return frozenset()


TRITON_READER = TritonReader(translate_config, _label_files, _warmup_files)
