"""Reading CSV files: quoted line breaks, unclosed quotes, titles and comments.

The oracle is Python's `csv.writer`: the cells that it was given must come back. Files with mistakes
in them are written out in the tests, beside the line that the error must name.
"""

import csv
import io
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stuckat.core.errors import TableError
from stuckat.core.files.tables import all_rows_under, guess_header, read_columns, rows_under

COLUMNS = ["step", "sample", "loss"]
HEADER = "step,sample,loss\n"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("tables") / "table.csv"


def read_known_columns(path):
    return list(read_columns(path, COLUMNS, [], print))


def read_with_guessed_header(path):
    return list(rows_under(path, guess_header(path), COLUMNS))


both_readers = pytest.mark.parametrize("read", [read_known_columns, read_with_guessed_header])
# The texts for the column "sample" are joined from these pieces. Most could confuse a CSV reader.
PIECES = ["Once", " upon a time", ", ", ";", "|", "\t", '"', "\n", "\n\n", "\n# ", "\n,,\n"]
samples = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)


@both_readers
@settings(derandomize=True, deadline=None)
@given(st.lists(samples, min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_the_cells_that_a_csv_writer_wrote_come_back_with_their_lines(path, read, texts, separator):
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(COLUMNS)
    expected = []
    for step, text in enumerate(texts):
        expected.append((buffer.getvalue().count("\n") + 1, [str(step), text.strip(), "2.5"]))
        writer.writerow([step, text, 2.5])
    path.write_bytes(buffer.getvalue().encode())
    assert read(path) == expected


@pytest.mark.parametrize(
    "text",
    [
        "one, two\nthree, four",
        "the cat sat on it\n" * 150 + "end",
        "red, green, blue, black\n" * 3 + "end",
        "the cat sat on the mat, twice",
    ],
    ids=["lines as wide as rows", "longer than the search", "a list", "one line"],
)
def test_prose_in_every_row_is_not_taken_for_the_header(path, text):
    path.write_text(HEADER + "".join(f'{step},"{text}",2.5\n' for step in range(60)))
    rows = [cells for _, cells in read_with_guessed_header(path)]
    assert rows == [[str(step), text, "2.5"] for step in range(60)]


def test_a_cell_in_the_first_column_may_begin_with_a_line_break(path):
    path.write_text('sample,step,loss\n"\nOnce",0,2.5\n')
    assert read_known_columns(path) == [(2, ["0", "Once", "2.5"])]


def test_a_line_break_in_a_columns_name_reads_as_a_space(path):
    path.write_text('step,"train\nloss"\n0,2.5\n1,2.4\n')
    header = guess_header(path)
    assert header.names == ["step", "train loss"]
    assert list(rows_under(path, header, ["train loss"])) == [(3, ["2.5"]), (4, ["2.4"])]


@both_readers
@pytest.mark.parametrize(
    "rest",
    [
        "",
        "\n",
        "\n2,x,2.3\n",
        '\n2,x,2.3\n3,"quoted",2.2\n',
        '\n2,x,2.3\n3,"also open,2.2\n',
        '\n2,x,2.3\n3,stray",2.2\n',
        '\n2,x,2.3\n\n3,x,2.2"\n',
        "\n2,x,2.3" * 30_000,
    ],
    ids=range(8),
)
def test_an_unclosed_quote_is_an_error_at_the_line_of_its_row(path, read, rest):
    """Line 4 opens a quote. `rest` is what follows, and may hold quotes that seem to close it."""
    path.write_text(HEADER + '0,"two\nlines",2.5\n1,"open,2.4' + rest)
    with pytest.raises(TableError, match=r'table.csv, line 4: a quote \("\) opens a cell'):
        read(path)


@both_readers
def test_an_error_after_a_quoted_line_break_names_its_own_line(path, read):
    path.write_text(HEADER + '0,"a\n\nb",2.5\n1,x,2.4\n2,x,2.3,extra\n3,x,2.2\n')
    with pytest.raises(TableError, match="line 6: more cells"):
        read(path)


@both_readers
@pytest.mark.parametrize(
    "title", ['"My run', '"My run,,', 'Run,"first', '# see,"this', '"', '5" x']
)
@pytest.mark.parametrize("sample", ["x", '"x"', 'x"', '"\nx"'])
def test_a_stray_quote_in_a_title_or_a_comment_does_no_harm(path, read, title, sample):
    path.write_text(f'{title}\n{HEADER}0,{sample},2.5\n# a note,"open\n1,y,2.4\n2,z,2.3\n')
    assert [cells[2] for _, cells in read(path)] == ["2.5", "2.4", "2.3"]


@both_readers
def test_a_stray_quote_in_the_header_swallows_no_rows(path, read):
    path.write_text('step,loss,"sample\n0,2.5,x\n1,2.4,y"\n2,2.3,z\n')
    assert [cells[0] for _, cells in read(path)] == ["0", "1", "2"]


@both_readers
def test_quoted_cells_may_be_padded_with_spaces(path, read):
    path.write_text(HEADER + '0, "a, b" , 2.5\n')
    assert read(path) == [(2, ["0", "a, b", "2.5"])]


def test_separators_make_an_empty_row_only_outside_quotes(path):
    path.write_text('loss,sample\n2.5,"a\n,\n"\n,\n\n# a note\n2.4,b\n')
    rows = list(all_rows_under(path, guess_header(path), ["loss"]))
    assert rows == [(2, ["2.5"]), (5, [""]), (8, ["2.4"])]


@pytest.mark.parametrize("first_row", ["", '0,"open,2.5\n'], ids=["valid", "unclosed"])
def test_memory_stays_flat_on_a_file_of_ten_megabytes(path, first_row):
    sample = "x" * 1000 if first_row else '"' + "x" * 500 + "\n" + "x" * 500 + '"'
    path.write_text(HEADER + first_row + f"1,{sample},2.5\n" * 10_000)
    tracemalloc.start()
    try:
        rows = rows_under(path, guess_header(path), COLUMNS)
        if first_row:
            with pytest.raises(TableError, match="line 2: a quote"):
                next(rows)
        else:
            assert sum(1 for _ in rows) == 10_000
        assert tracemalloc.get_traced_memory()[1] < 2 << 20  # The peak is under 2 MiB.
    finally:
        tracemalloc.stop()
