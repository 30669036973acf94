"""CSV as programs and spreadsheets save it."""

import csv
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool_batching import InvalidInput, SessionSpec, TensorSpec
from carpool_server.feeds import from_csv
from carpool_server.feeds.form import RowForm

GAP = "\0"
TABLE = {"fee": TensorSpec("float64", [None]), "plan": TensorSpec("string", [None])}


def read(text, inputs=TABLE, **examples):
    """Each row's values, or its line and error."""
    form, rows = RowForm(SessionSpec(inputs, {}, is_table=True, examples=examples)), []
    for block in from_csv.csv_rows(io.BytesIO(text.encode()), form).each:
        if isinstance(block.feeds, InvalidInput):
            rows.append(f"{block.lines[0]}: {block.feeds}")
        else:
            rows += zip(*(block.feeds[name].tolist() for name in inputs), strict=True)
    return rows


@pytest.mark.parametrize(
    "text",
    [
        "fee,plan\n1234.5,007\n-0.125,NA\n3,\n",
        "\ufeffPlan,id,FEE\r\n007,1,1234.5\r\nNA,2,-.125\r\n,3,3e0",
        "fee;plan\r1234,5;007\r-0,125;NA\r3;\r",
        "fee;plan\n1234.5;007\n-0.125;NA\n3;\n",
        "sep=;\nFees, by plan;\n\nfee;plan;\n1.234,50;007;\n;;\n\n\u22120,125;NA;\n3,000;;\n;;\n",
        'fee,plan\n"1,234.5","007"\n-0.125,NA,,\n \n3.000,""\n',
        'fee,plan\n"1 234,5",007\n"-0,125",NA\n3,\n',
        "fee\tplan\n1'234.5\t007\n-0.125\tNA\n3\t\n",
        'fee, plan\n1234.5, "007"\n-0.125, NA \n3, \n',
    ],
)
def test_every_way_to_save_one_table(text):
    assert read(text) == [(1234.5, "007"), (-0.125, "NA"), (3, GAP)]


@pytest.mark.parametrize("cell", ["", "NA", "#N/A", "null", "nan", " "])
def test_a_gap_among_numbers(cell):
    [(fee, _)] = read(f"fee,plan\n{cell},a\n")
    assert np.isnan(fee)


@pytest.mark.parametrize(
    "text",
    ['fee,plan\n"1,234",a\n', "fee;plan\n1.234;a\n", "fee;plan\n1,234;a\n1.5;a\n1,5;a\n"],
)
def test_a_mark_that_could_be_either_is_not_guessed(text):
    assert "may mark decimals or thousands" in read(text)[0]


def test_other_numbers_settle_what_a_mark_is():
    assert read("fee;plan\n1.234;a\n0,5;a\n") == [(1234, "a"), (0.5, "a")]
    assert read("fee;plan\n1.234;a\n0.5;a\n") == [(1.234, "a"), (0.5, "a")]


def test_a_bad_row_fails_alone_and_has_its_line():
    assert read('Title\nfee,plan\n1,"a\nb"\n\n12%,c\n1,2,3\n4\n5,e\n') == [
        (1, "a\nb"),
        "6: input 'fee' holds '12%', expected a number",
        "7: the row has 3 cells, and the header has 2",
        "8: the row has 1 cells, and the header has 2",
        (5, "e"),
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('fee,plan\n1,"a\n2,b\n', "a quote in line 2 is not closed"),
        ("fee,plan,fee\n1,a,2\n", "two of its columns are called 'fee'"),
        ("Fee,plan,FEE\n1,a,2\n", "'Fee' and 'FEE' could both be 'fee'"),
        ("Title\nfees;plan\n1;a\n", "needs 'fee', but the names given are 'fees', 'plan'"),
        ("\n\n", "it has no rows"),
    ],
)
def test_a_fault_of_the_whole_file(text, words):
    with pytest.raises(InvalidInput, match=words):
        read(text)


@pytest.mark.parametrize("text", ["fee,plan\n1,a \n", "fee,plan\n1, a\n", "fee, plan\n1, a\n"])
@pytest.mark.parametrize("category", ["a", " a"])
def test_text_gets_the_spaces_that_the_models_categories_have(text, category):
    assert read(text, plan=[category]) == [(1, category)]


def test_whole_numbers_stay_exact():
    rows = read(f"n,id\n{2**62 + 1},a\n2.0,b\n2.5,c\n,d\n", {"n": TensorSpec("int64", [None])})
    assert rows[:2] == [(2**62 + 1,), (2,)]
    assert "does not fit int64" in rows[2]
    assert "cannot be missing" in rows[3]


def test_one_column_has_no_delimiter():
    assert read("Fees\n\nfee\n1,5\n2\n", {"fee": TABLE["fee"]}) == [(1.5,), (2,)]
    assert read('plan\na, b\n"c"\n', {"plan": TABLE["plan"]}) == [("a, b",), ("c",)]


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n1.5,2\n",
        "1.5,2\n",
        "0,1\n1.5,2\n",
        ",0,1\n0,1.5,2\n",
        "Title\nID;a;b\n9;1,5;2\n",
        'x\n"[1.5, 2]"\n',
    ],
)
def test_a_matrix_takes_columns_in_order(text):
    assert read(text, {"x": TensorSpec("float32", [None, 2])}) == [([1.5, 2],)]


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(
    st.lists(
        st.tuples(st.floats(allow_nan=False), st.text(',;"\r\n aé\ufeff', min_size=1)), min_size=1
    ),
    st.sampled_from(",\t"),
    st.integers(1, 40),
)
def test_what_is_written_is_read_wherever_the_pieces_end(rows, delimiter, piece):
    text = io.StringIO(newline="")
    csv.writer(text, delimiter=delimiter).writerows([["fee", "plan"], *rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(from_csv, "_PIECE_CHARACTERS", piece)
        patch.setattr(from_csv, "_HEADER_WITHIN_LINES", 1)
        assert read(text.getvalue()) == rows


@pytest.mark.parametrize("label", ["Total", "Grand total:", "SUMME"])
def test_a_last_row_of_totals_is_not_answered(label):
    rows = read(f"id;fee;plan\nTotal;1,5;\n2;1000;a\n{label};1.001,5;\n;;\n")
    assert rows[:2] == [(1.5, GAP), (1000, "a")]
    assert rows[2].startswith(f"4: the last row, {label!r}, seems to add up the others")


def test_a_last_row_with_other_text_is_data():
    assert read("id,fee,plan\nTotal,1,a\n") == [(1, "a")]


def test_a_quoted_gap_in_the_only_column_is_a_row():
    assert read('plan\na\n""\n\nb\n', {"plan": TABLE["plan"]}) == [("a",), (GAP,), ("b",)]
