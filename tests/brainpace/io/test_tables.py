import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from brainpace import InputError
from brainpace.io.tables import (
    get_column_name,
    parse_numeric_column,
    read_csv,
    read_table,
    read_text,
    write_csv,
)

CLEAN = "participant_id,site,age\n007,Zürich,12.5\n008,Köln,\n"
VARIANTS = {
    "clean": CLEAN.encode(),
    "tabs and CRLF": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode(),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").encode(),
    "UTF-8 with BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 without BOM": CLEAN.encode("utf-16-le"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "a title and empty rows": ("Our study,,\nExported,today,\n\n" + CLEAN + ",,\n").encode(),
    "spaces and case": CLEAN.replace(",", " , ")
    .replace("participant_id", "Participant ID")
    .encode(),
    "full-width digits": CLEAN.replace("12.5", "１２．５").encode(),
    "coded missing": CLEAN.replace("Köln,", "Köln,-9999").encode(),
    "n/a": CLEAN.replace("Köln,", "Köln,n/a").encode(),
}


def assert_expected_cells(path):
    table = read_table(path, ["participant_id"])
    assert list(table.cells[get_column_name(table, "participant_id")]) == ["007", "008"]
    assert list(table.cells["site"]) == ["Zürich", "Köln"]
    assert parse_numeric_column(table, "AGE") == pytest.approx([12.5, float("nan")], nan_ok=True)


@pytest.mark.parametrize("variant", VARIANTS)
def test_read_table_is_invariant_to_encoding_and_layout(tmp_path, variant):
    (tmp_path / "t.csv").write_bytes(VARIANTS[variant])
    assert_expected_cells(tmp_path / "t.csv")


def test_read_table_reads_workbook_with_error_cell(tmp_path):
    table = {"participant_id": ["007", "008"], "site": ["Zürich", "Köln"], "age": [12.5, "#N/A"]}
    pd.DataFrame(table).to_excel(tmp_path / "t.xlsx", index=False, startrow=2)
    assert_expected_cells(tmp_path / "t.xlsx")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,age\n1,12\n2,old\n", "row 3: age is 'old'"),
        ('id,age\n1,"1,234"\n', "row 2: age is '1,234'"),
        ("id,age\n1,12\n2,1,5\n3,4\n", "row 3: more cells"),
        ("id,age,age\n1,2,3\n", "2 columns called"),
        ("id,age\n", "no rows"),
        ("id;age\n1;850\n2;1.210\n", "row 3: age is '1.210', whose separator"),
    ],
)
def test_invalid_table_raises_with_cause(tmp_path, text, cause):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        parse_numeric_column(read_table(tmp_path / "t.csv", ["id"]), "age")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a;b\n1.210;0,5\n850;1\n", [1210, 850]),
        ("a;b\n1.210,5;1\n1.234.567;1\n", [1210.5, 1234567]),
        ("a;b\n1,210;1\n2,5;1\n", [1.21, 2.5]),
        ("a;b\n1,210;1\n2;1\n", [1.21, 2]),
        ("a;b\n1.210;1\n2;1\n", [1.21, 2]),
        ("a;b\n1.210;0,5\n0.25;1\n", [1.21, 0.25]),
        ('a,b\n"1,210",0.5\n850,1\n', [1210, 850]),
        ('a,b\n1.210,0.5\n850,"1,2"\n', None),
        ("a;b\n1\u00a0210,5;1\n1'210;1\n", [1210.5, 1210]),
    ],
)
def test_separators_follow_column_then_table(tmp_path, text, expected):
    (tmp_path / "t.csv").write_text(text)
    table = read_table(tmp_path / "t.csv")
    if expected is None:
        with pytest.raises(InputError, match="decimals or thousands"):
            parse_numeric_column(table, "a")
    else:
        assert parse_numeric_column(table, "a").tolist() == expected


def test_read_text_prefers_valid_utf_8(tmp_path):
    text = "1.0,−0.0054,0.1\n−0.0054,1.0,−0.2\n"
    (tmp_path / "t.csv").write_text(text)
    assert read_text(tmp_path / "t.csv") == text


def test_read_table_keeps_unnamed_first_column_as_row_names(tmp_path):
    (tmp_path / "t.csv").write_text(",a,b\nP1,1,2\n")
    table = read_table(tmp_path / "t.csv")
    assert (list(table.row_names), list(table.cells.columns)) == (["P1"], ["a", "b"])


@given(st.lists(st.text("=+-@'1.ax<, \"", min_size=1), min_size=1))
def test_write_csv_escapes_formulas_and_round_trips(tmp_path_factory, cells):
    path = tmp_path_factory.getbasetemp() / "text.csv"
    write_csv(path, pd.DataFrame({"=n": 1, "text": cells}))
    assert (path.read_text()[:3], read_csv(path).columns[0]) == ("'=n", "=n")
    assert list(read_csv(path)["text"]) == cells
    for cell in pd.read_csv(path, dtype=str, keep_default_na=False)["text"]:
        assert cell[0] not in "=+-@" or set(cell[1:]) <= set("1.")
