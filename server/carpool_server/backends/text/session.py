"""Tokenises, runs the transformer and applies the head, all in one run."""

from collections.abc import Sequence

import numpy as np

from carpool_batching import DEFAULT_OPTIONS, RunOptions, Session, Tensors
from carpool_batching.core.dtypes import NUMPY_DTYPES, Array
from carpool_batching.core.measure import cut_by_length
from carpool_batching.core.session import refuse_targets
from carpool_server.backends.options import LoadError
from carpool_server.backends.text.heads import Head
from carpool_server.backends.text.parameters import RAW
from carpool_server.backends.text.reader import Row
from carpool_server.backends.text.spec import TextSpec

_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
# As a share of the most tokens in a pass.
_MOST_PADDING = 1 / 4
_STATES, _LOGITS = ("last_hidden_state", "token_embeddings"), ("logits",)


class Encoder:
    """A session that takes token ids, with a head on it."""

    def __init__(self, transformer: Session, head: Head, pad_id: int) -> None:
        assert transformer.spec is not None
        self.transformer = transformer
        self._head = head
        self._pad_id = pad_id
        inputs, outputs = transformer.spec.inputs, transformer.spec.outputs
        self._dtypes = {n: NUMPY_DTYPES[x.dtype] for n, x in inputs.items() if not x.optional}
        if not set(_INPUTS[:2]) <= self._dtypes.keys() <= set(_INPUTS):
            raise LoadError(
                f"the transformer takes {', '.join(self._dtypes)}; a text model's takes input_ids "
                "and attention_mask, and at most token_type_ids and position_ids besides"
            )
        names = _STATES if head.task == "embed" else _LOGITS
        self._output = next((name for name in names if name in outputs), "")
        if not self._output:
            raise LoadError(f"the transformer gives {', '.join(outputs)}, and not {names[0]}")

    def run(self, rows: Sequence[Row], options: RunOptions = DEFAULT_OPTIONS) -> dict[str, Array]:
        """Padding goes on the right, where it moves no token's position."""
        lengths = np.array([len(row.tokens.ids) for row in rows])
        positions = np.arange(lengths.max())
        mask = positions < lengths[:, None]
        ids, types = np.full(mask.shape, self._pad_id), np.zeros(mask.shape, np.int64)
        ids[mask] = [id for row in rows for id in row.tokens.ids]
        types[mask] = [kind for row in rows for kind in row.tokens.types]
        made = dict(zip(_INPUTS, (ids, mask, types, positions * mask), strict=True))
        feeds = {name: made[name].astype(dtype, copy=False) for name, dtype in self._dtypes.items()}
        output = self.transformer.run(feeds, [self._output], (), options)[self._output]
        pooled = mask & (positions >= np.array([[row.unpooled] for row in rows]))
        raw = bool(options.parameters.get(RAW))
        return self._head.outputs(output.astype(np.float32, copy=False), pooled, raw)


class TextSession(Session):
    shares_memory = False
    spec: TextSpec

    def __init__(self, spec: TextSpec, encoder: Encoder, most_tokens: int) -> None:
        """`most_tokens` bounds what the transformer is given at once, and so its memory."""
        self.spec = spec
        self._encoder = encoder
        self._most_tokens = most_tokens

    def run(
        self,
        feeds: Tensors,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Tensors:
        refuse_targets(targets)
        rows = list(self.spec.reader.rows(feeds, options.parameters))
        parts = self._parts([len(row.tokens.ids) for row in rows])
        answers = [self._encoder.run([rows[place] for place in part], options) for part in parts]
        places = np.argsort([place for part in parts for place in part])
        return {
            name: np.concatenate([self._no_rows(name), *(x[name] for x in answers)])[places]
            for name in fetches or self.spec.outputs
        }

    def close(self) -> None:
        self._encoder.transformer.close()

    def _parts(self, lengths: Sequence[int]) -> list[list[int]]:
        """The rows of each pass. A batch that the queue has grouped usually needs only one."""
        assert self.spec.measure is not None
        most = self._most_tokens
        padding = most * _MOST_PADDING / self.spec.measure.padding_cost
        return cut_by_length(lengths, len(lengths), most, padding)

    def _no_rows(self, name: str) -> Array:
        output = self.spec.outputs[name]
        return np.empty([size or 0 for size in output.shape or ()], NUMPY_DTYPES[output.dtype])
