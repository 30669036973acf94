"""How one row of a file becomes a request, and how its answer becomes a row again."""

import difflib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from carpool_batching import InvalidInput, SessionSpec, Tensors, TensorSpec
from carpool_batching.core.casting import means_the_same
from carpool_batching.core.dtypes import Array
from carpool_batching.core.tables import fit_shape, loosely, match_columns
from carpool_server.common.names import listed

Carried: TypeAlias = Mapping[str, Any]
"""Columns that go from the input to the output as they are, each a list or an Arrow array."""


class Block(NamedTuple):
    """Rows that follow each other in a file."""

    feeds: Tensors | InvalidInput
    """A request, or why this one row makes none."""
    lines: Sequence[int | None] = (None,)
    """One for each row."""
    carried: Carried = MappingProxyType({})

    @property
    def rows(self) -> int:
        return len(self.lines)

    def part(self, start: int, stop: int) -> "Block":
        if start == 0 and stop >= self.rows:
            return self
        assert not isinstance(self.feeds, InvalidInput)
        feeds, carried = (
            {n: x[start:stop] for n, x in m.items()} for m in (self.feeds, self.carried)
        )
        return Block(feeds, self.lines[start:stop], carried)

    def parts(self, rows: int) -> Iterator["Block"]:
        return (self.part(start, start + rows) for start in range(0, self.rows, rows))


class Rows(NamedTuple):
    each: Iterator[Block]
    total: int | None


@dataclass
class RowForm:
    """A row lacks the leading dimension of each tensor in which that is free, or is 1.

    With `whole`, rows are requests and answers as they are.
    With `only_inputs`, a column that is not an input is an error.
    """

    spec: SessionSpec
    whole: bool = False
    only_inputs: bool = False
    how_to_set_aside = ""

    def only_input(self, fix: str) -> str:
        if (name := self.spec.only_input) is None:
            names = self.spec.required or self.spec.inputs
            raise InvalidInput(f"the model's inputs are {listed(names)}, so {fix}")
        return name

    def inputs_among(self, columns: Collection[str]) -> list[str]:
        """Other columns, such as ids and labels, are left out."""
        self._refuse_if_only_inputs([name for name in columns if name not in self.spec.inputs])
        self._refuse_missing(columns, columns)
        return [name for name in columns if name in self.spec.inputs]

    def sort_columns(
        self, columns: Collection[str], any_case: bool = False
    ) -> tuple[dict[str, str], list[str]]:
        """The column of each input, and the columns to carry to the output."""
        given = [name for name in columns if not self.sets_aside(name)]
        if any_case or self.spec.is_table:
            inputs = match_columns(given, self.spec.inputs)
        else:
            inputs = {name: name for name in given if name in self.spec.inputs}
        taken = set(inputs.values())
        others = [name for name in columns if name not in taken]
        if not self.spec.is_table:
            self._refuse_if_only_inputs(others)
        self._refuse_missing(inputs, columns)
        if others and len(inputs) < len(self.spec.inputs):
            self.check_spelling(others, [name for name in self.spec.inputs if name not in inputs])
        return inputs, self.carried(others)

    def sets_aside(self, column: str) -> bool:
        """Whether the user has said that it is no input."""
        return False

    def carried(self, others: Sequence[str]) -> list[str]:
        """Of the columns that are not inputs."""
        return []

    def check_spelling(self, others: Sequence[str], absent: Sequence[str]) -> None:
        """Of the columns that are not inputs, while optional inputs are `absent`."""

    def check_dtype(self, name: str, dtype: np.dtype[Any]) -> None:
        """Of an array that can be cast. For a sample, that is enough."""

    def check_beside_rows(self, members: Mapping[str, Any]) -> None:
        """Of what else the body of a REST `predict` holds. A sample has no use for it."""

    def row_rank(self, name: str) -> int | None:
        tensor = self.spec.inputs[name]
        return None if tensor.shape is None else len(tensor.shape) - self._lacks_a_dimension(tensor)

    def feed(self, name: str, value: Array) -> Array:
        tensor = self.spec.inputs[name]
        if not self._lacks_a_dimension(tensor):
            return fit_shape(value, tensor) if self.spec.is_table else value
        # A row may also be written as a request of one row, and one value without its brackets.
        for shape in ((1, *value.shape), value.shape, value.shape or (1, 1)):
            if shape[:1] == (1,) and tensor.accepts_shape(shape):
                return value.reshape(shape)
        row = TensorSpec(tensor.dtype, (tensor.dims or ())[1:])
        raise InvalidInput(
            f"input {name!r} has shape {list(value.shape)}, expected {row.shape_text()} in a row"
        )

    def answer(self, outputs: Tensors) -> dict[str, Array]:
        return {name: self._row_of(name, array) for name, array in outputs.items()}

    def _refuse_if_only_inputs(self, others: Sequence[str]) -> None:
        if others and self.only_inputs:
            raise InvalidInput(f"unknown input {others[0]!r}; expected {listed(self.spec.inputs)}")

    def _refuse_missing(self, inputs: Collection[str], columns: Collection[str]) -> None:
        if missing := [name for name in self.spec.required if name not in inputs]:
            raise InvalidInput(
                f"the model needs {listed(missing)}, but the names given are {listed(columns)}"
            )

    def _row_of(self, name: str, array: Array) -> Array:
        tensor = self.spec.outputs[name]
        if not (array.ndim and self._lacks_a_dimension(tensor)):
            return array
        # Where no input has rows, a free dimension counts something else, such as detections.
        if _is_free(tensor) and not any(map(_is_free, self.spec.inputs.values())):
            return array
        if len(array) != 1:
            raise InvalidInput(
                f"output {name!r} has shape {list(array.shape)}, which is not one row; "
                "use --whole-requests"
            )
        return np.asarray(array[0, ...])

    def _lacks_a_dimension(self, tensor: TensorSpec) -> bool:
        return not self.whole and (_is_free(tensor) or (tensor.shape or ())[:1] == (1,))


@dataclass(kw_only=True)
class JobForm(RowForm):
    """For rows whose answers are kept. It refuses what the client would, and guesses nothing."""

    ignored: Collection[str]
    kept: Collection[str]
    can_carry: bool
    signature: str
    how_to_set_aside = "; name the others with --keep or --ignore"

    def sets_aside(self, column: str) -> bool:
        return column in self.ignored or column in self.kept

    def carried(self, others: Sequence[str]) -> list[str]:
        if not self.can_carry:
            self._refuse_unknown(others, ", or write a format that carries it, such as .csv")
        return [name for name in others if name not in self.ignored]

    def check_spelling(self, others: Sequence[str], absent: Sequence[str]) -> None:
        names = list(map(loosely, absent))
        alike = [c for c in others if difflib.get_close_matches(loosely(c), names, cutoff=0.5)]
        self._refuse_unknown([c for c in alike if c not in self.kept], ", or carry it with --keep")

    def inputs_among(self, columns: Collection[str]) -> list[str]:
        inputs = super().inputs_among([name for name in columns if name not in self.ignored])
        self._refuse_unknown([name for name in columns if name not in inputs])
        return inputs

    def check_dtype(self, name: str, dtype: np.dtype[Any]) -> None:
        wanted = self.spec.inputs[name].dtype
        if not (self.spec.is_table or means_the_same(dtype, wanted)):
            raise InvalidInput(
                f"input {name!r} is {dtype.name}, expected {wanted}; if the values need no scaling "
                f"or other step, save them with .astype({wanted!r})"
            )

    def check_beside_rows(self, members: Mapping[str, Any]) -> None:
        if (named := members.get("signature_name") or self.signature) != self.signature:
            raise InvalidInput(
                f"it is for signature {named!r:.80}, not {self.signature!r}; give --signature"
            )
        self._refuse_unknown([name for name in members if name != "signature_name"])

    def _refuse_unknown(self, names: Collection[str], other_way: str = "") -> None:
        if unknown := [name for name in names if name not in self.ignored]:
            raise InvalidInput(
                f"unknown input {unknown[0]!r:.80}; expected {listed(self.spec.inputs)}. Correct "
                f"the name, or leave the column out with --ignore{other_way}"
            )


def _is_free(tensor: TensorSpec) -> bool:
    return tensor.shape is None or tensor.has_rows
