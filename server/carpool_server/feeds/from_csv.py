"""Feeds from CSV, as programs and spreadsheets save it.

The header is the first row that names the model's inputs, and it gives the delimiter. Every cell is
read as text, and then as its input's dtype.
"""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from carpool_batching import InvalidInput
from carpool_batching.core.tables import loosely
from carpool_server.feeds.cells import Faults, Notation
from carpool_server.feeds.form import RowForm, Rows
from carpool_server.feeds.from_table import Piece, TableForm, matrix_input

_PIECE_CHARACTERS = 2**20
_MOST_CELL_CHARACTERS = 2**26
_HEADER_WITHIN_LINES = 50
_DELIMITERS = ",;\t|"
# For a file of one column, in which a comma is part of the cell.
_NO_DELIMITER = "\x1f"
_A_TOTAL = re.compile(
    r"\s*((grand )?total[est]*|(gesamt)?summe|gesamt|sum|somme|suma|totaal|合[计計]):?\s*",
    re.IGNORECASE,
)


class Header(NamedTuple):
    names: list[str]
    delimiter: str
    lines: int
    """Before the first row."""
    is_padded: bool
    """Whether it has spaces around its delimiters, so that its rows will too."""


def csv_rows(stream: IO[bytes], form: RowForm) -> Rows:
    matrix = matrix_input(form)
    header, pieces = read_csv(
        stream, list(form.spec.required or form.spec.inputs), matrix and matrix[1]
    )
    table = TableForm(header.names, form, Notation(header.delimiter))

    def blocks() -> Iterator[Any]:
        for piece in pieces:
            # A delimiter at the end of each line makes a column with no name and no values.
            blank = [
                n for n, x in piece.columns.items() if _is_unnamed(n) and x.null_count == len(x)
            ]
            for block in table.blocks(piece):
                yield block._replace(
                    carried={n: x for n, x in block.carried.items() if n not in blank}
                )

    return Rows(blocks(), None)


def read_csv(
    stream: IO[bytes], names: Sequence[str] = (), width: int | None = None
) -> tuple[Header, Iterator[Piece]]:
    """The header has `names`, or else at least `width` cells, or else the most."""
    csv.field_size_limit(_MOST_CELL_CHARACTERS)
    text = io.TextIOWrapper(stream, "utf-8-sig", newline="")
    start = list(islice(text, _HEADER_WITHIN_LINES))
    if any("\0" in line for line in start[:1]):
        raise InvalidInput("it is not UTF-8 text; save it as CSV in UTF-8")
    header = _find_header(start, names, width)
    return header, _pieces(start[header.lines :], text, header)


def _find_header(lines: Sequence[str], names: Sequence[str], width: int | None) -> Header:
    wanted = set(map(loosely, names))
    found = []
    for delimiter in _DELIMITERS:
        reader, before = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
        with suppress(csv.Error):
            for cells in reader:
                filled = sum(bool(cell.strip()) for cell in cells)
                matches = len(wanted & set(map(loosely, cells)))
                # A title fills one cell or a few, and a header as many as any row.
                fit = min(filled, width) if width else filled if not names else min(filled, 2)
                if filled:
                    found.append(
                        ((matches, fit, -before, filled), cells, delimiter, reader.line_num)
                    )
                before = reader.line_num
    if not found:
        raise InvalidInput("it has no rows")
    (matches, _, top, _), cells, delimiter, end = max(found, key=lambda each: each[0])
    if len(cells) == 1:
        delimiter = _NO_DELIMITER
    is_padded = delimiter != "\t" and lines[end - 1].count(f"{delimiter} ") >= max(
        1, len(cells) - 1
    )
    cells = [cell.strip() for cell in cells]
    places = [str(place) for place in range(len(cells))]
    is_counted = [cell for cell in cells if cell] == places[: sum(map(bool, cells))]  # By pandas.
    if width and not matches and not is_counted and all(map(_is_number, cells)):
        return Header(places, delimiter, -top, is_padded)
    cells = [cell or f"Unnamed: {place}" for place, cell in enumerate(cells)]
    return Header(cells, delimiter, end, is_padded)


def _pieces(first: list[str], text: IO[str], header: Header) -> Iterator[Piece]:
    done = header.lines
    lines = first + text.readlines(_PIECE_CHARACTERS)
    held: Piece | None = None
    while lines:
        count, faults = len(lines), Faults()
        if (columns := _line_by_line(lines, header)) is not None:
            numbers = np.arange(done + 1, done + 1 + count)
        else:
            columns, numbers, faults, count = _row_by_row(lines, text, header, done)
        kept = np.zeros(len(numbers), bool)
        if header.delimiter == _NO_DELIMITER:  # It is how programs tell a gap from a blank line.
            kept[:] = [lines[n].strip() == '""' for n in (numbers - done - 1).tolist()]
        if (piece := _without_blank_rows(columns, numbers, faults, header, kept)).lines:
            if held:
                yield held
            held = piece
        done += count
        lines = text.readlines(_PIECE_CHARACTERS)
    if held:
        yield _without_total(held)


def _without_total(piece: Piece) -> Piece:
    """A spreadsheet's last row may add up the others, and would be answered like one."""
    cells = (column[-1].as_py() or "" for column in piece.columns.values())
    label, *rest = [cell for cell in cells if cell.strip()] or [""]
    if not (_A_TOTAL.fullmatch(label) and rest and not any(map(str.isalpha, "".join(rest)))):
        return piece
    fault = InvalidInput(
        f"the last row, {label!r}, seems to add up the others; delete it or, if it is data, move it"
    )
    return piece._replace(faults={**piece.faults, len(piece.lines) - 1: fault})


def _line_by_line(lines: list[str], header: Header) -> list[Any] | None:
    """The quick way, which counts only if each line turns out to be one whole row."""
    if header.is_padded:
        return None
    places = [str(place) for place in range(len(header.names))]
    # A quote that is left open would swallow this last line.
    last = header.delimiter.join(["0"] * len(places))
    data = "".join([*lines, "" if lines[-1].endswith(("\n", "\r")) else "\n", last, "\n"]).encode()
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                column_names=places, use_threads=False, block_size=len(data) + 1
            ),
            pyarrow.csv.ParseOptions(delimiter=header.delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(places, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
    except pa.ArrowException:
        return None
    # It would also drop a byte order mark.
    if table.num_rows != len(lines) + 1 or lines[0].startswith("\ufeff"):
        return None
    return [column.combine_chunks()[:-1] for column in table.columns]


def _row_by_row(
    lines: list[str], rest: IO[str], header: Header, done: int
) -> tuple[list[Any], Any, Faults, int]:
    """It reads on in `rest` to the end of a cell with several lines, and says how many it read."""
    width, padded = len(header.names), header.is_padded
    reader = csv.reader(
        chain(lines, rest), delimiter=header.delimiter, skipinitialspace=padded, strict=not padded
    )
    rows: list[list[str]] = []
    numbers, faults = [], Faults()
    while reader.line_num < len(lines):
        numbers.append(done + reader.line_num + 1)
        try:
            cells = [cell.strip() for cell in next(reader)] if padded else next(reader)
        except csv.Error as error:
            raise InvalidInput(
                f"a quote in line {numbers[-1]} is not closed as it should be: {error}"
            ) from None
        if "".join(cells[width:] if len(cells) >= width else cells).strip():
            problem = f"the row has {len(cells)} cells, and the header has {width}"
            faults[len(rows)] = InvalidInput(problem)
        rows.append(cells[:width] + [""] * (width - len(cells)))
    columns = [
        pa.array([x or None for x in cells], pa.string()) for cells in zip(*rows, strict=True)
    ]
    return columns, np.array(numbers), faults, reader.line_num


def _without_blank_rows(
    columns: list[Any], numbers: Any, faults: Faults, header: Header, kept: Any
) -> Piece:
    kept[list(faults)] = True
    for cells in columns:
        if kept.all():
            break
        kept |= ~pc.utf8_is_space(cells).fill_null(True).to_numpy(zero_copy_only=False)
    if not kept.all():
        columns, places = [cells.filter(kept) for cells in columns], kept.cumsum() - 1
        faults = {int(places[row]): fault for row, fault in faults.items()}
    return Piece(dict(zip(header.names, columns, strict=True)), numbers[kept].tolist(), faults)


def _is_unnamed(name: str) -> bool:
    return name.startswith("Unnamed: ")


def _is_number(cell: str) -> bool:
    try:
        Notation().read("", cell.replace(",", "."))
    except InvalidInput:
        return False
    return True
