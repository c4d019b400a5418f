import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hogwild import InputError
from hogwild.readers.tables import read_table
from tests.properties import seeded

COLUMNS = {"user": ("user", "user_id"), "item": "item", "note": "note"}


@pytest.fixture
def read(tmp_path):
    def read(content, columns=COLUMNS, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode())
        return list(read_table(path, columns, optional=["note"], **options))

    return read


@pytest.mark.parametrize(
    "content",
    [
        "user,item\n1,a\n2,b\n",
        "\ufeffUser ID;ITEM \r\n1; a\r\n\r\n2;b\r\n;\r\n",
        "item\tx\tuserId\na\t\t1\nb\t\t2",
        "user|item|\n1|a|\n2|b|\n",
        "user::item\n1::a\n2::b\n",
        "user  item\n1     a\n2     b\n",
        'sep=,\nEach user and item\nuser,admin\n\n"user","item"\n"1", "a"\n"2","b"\n',
        "# user,item\n1,a\n2,b\n",
        "user,item\n1,a\nuser,item\n2,b\n",
        "1,a\n2,b\n",
        "Clicks\n\n1;a;\n2;b;\n",
        '{"user": 1, "item": "a"}\n\n{"Item": " b", "user_id": "2", "more": 0}\n',
        '[\n {"user": 1, "item": "a"},\n {"user": 2, "item": "b"}\n]',
    ],
)
def test_tables_as_people_save_them(read, content):
    rows = read(content, positions={2: {"user": 1, "item": 2}})
    assert [values for _, values in rows] == [["1", "a", None], ["2", "b", None]]


def test_line_numbers_count_blank_lines_and_breaks_in_cells(read):
    rows = read('\ntitle\nuser,item,note\n1,a,"x\n\ny"\n\n2,b,\n')
    assert rows == [(4, ["1", "a", "x\n\ny"]), (8, ["2", "b", ""])]


def test_columns_by_place(read):
    assert read("a,1,x\nb,2,y\n", {"user": 2, "item": 1}) == [(1, ["1", "a"]), (2, ["2", "b"])]
    assert read("item,who\na,1\n", {"user": 2, "item": "item"}) == [(2, ["1", "a"])]


def test_a_title_above_a_table_without_header_is_reported(read, caplog):
    read("Clicks\n1,a\n2,b\n", {"user": 1, "item": 2})
    assert "line 1: skipping 'Clicks'" in caplog.text


def test_only_a_title_that_could_be_a_row_is_reported_above_a_header(read, caplog):
    read("Clicks\n0,z\nuser,item\n1,a\n")
    assert "line 2: skipping '0,z'" in caplog.text and "Clicks" not in caplog.text


def test_a_row_that_holds_a_columns_name_is_no_header(read):
    rows = [(1, ["1", "a", None]), (2, ["2", "note", None]), (3, ["3", "item", None])]
    content = "1,a\n2,note\n3,item\n"
    assert read(content, {"user": 1, "item": 2, "note": "note"}) == rows
    assert read(content, positions={2: {"user": 1, "item": 2}}) == rows


def test_bare_quotes_in_tsv_do_not_swallow_rows(read, caplog):
    rows = read('user\titem\n"1\ta\n2"\t"b" c\n3\t"d ""e"""\n4\t"f\ng"\n"5\th"\n')
    cells = [['"1', "a"], ['2"', '"b" c'], ["3", 'd "e"'], ["4", "f\ng"], ['"5', 'h"']]
    assert [values[:2] for _, values in rows] == cells
    assert caplog.text.count("a quote that is not closed") == 1


def test_a_quoted_cell_of_a_tsv_file_may_have_paragraphs(read):
    rows = read('user\titem\n1\t"a\n\n\nb"\n2\t"c\n\n3\td\n')
    assert [(line, values[1]) for line, values in rows] == [(2, "a\n\n\nb"), (6, '"c'), (8, "d")]


def test_json_keeps_lists(read):
    assert read('{"user": 1.5, "item": ["a"], "note": null}') == [(1, ["1.5", ["a"], ""])]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n \n", "is empty"),
        ("user,item\n", "has no rows"),
        ("user,thing\n1,a\n", "line 1: there is no column for the item"),
        ("1,a,x\n2,b,y\n", "line 1: .* is not a header that names the user"),
        ("user,item,item\n1,a,b\n", "line 1: two columns are named 'item'"),
        ("user,item\n1,a\n2\n", "line 3: .* has 1 cells, where the table has 2"),
        ("user,item\n1,a,b\n", "line 2: .* has 3 cells"),
        ("1\n2,b\n3,c\n", "line 1: .* has 1 cells"),
        ("user,item\n1,a\n,b\n", "line 3: the user is empty"),
        ('user,item\n1,"a\n2,b\n', "line 2: a quote"),
        ('{"user": 1, "item": 2}\n{"user": 1}\n', "line 2: there is no column for the item"),
        ('{"user": 1, "item": null}\n', "line 1: the item is empty"),
    ],
)
def test_faults_name_the_file_and_line(read, content, message):
    with pytest.raises(InputError, match=rf"table\.csv.*{message}"):
        read(content, positions={2: {"user": 1, "item": 2}})


cells = st.text('ab,;|" \n', min_size=1, max_size=6).map(str.strip).filter(bool)


@seeded
@given(rows=st.lists(st.tuples(cells, cells), min_size=1, max_size=4), separator=st.sampled_from(",;|\t"))
def test_reads_back_what_the_csv_module_writes(read, rows, separator):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator).writerows([("user", "item"), *rows])
    assert [tuple(values[:2]) for _, values in read(buffer.getvalue())] == rows


@seeded
@given(pieces=st.lists(st.sampled_from(["user", "item", "note", "user,item\n", "::", *'1a,;\t "\n{}[]:'])))
def test_any_text_gives_whole_rows_or_is_named(read, pieces):
    try:
        rows = read("".join(pieces), positions={2: {"user": 1, "item": 2}})
    except InputError as error:
        assert "table.csv" in str(error)
    else:
        assert rows and all(user and item for _, (user, item, _) in rows)
