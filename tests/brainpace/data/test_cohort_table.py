"""Decisions about columns, codes, labels and joins."""

import functools

import numpy as np
import pytest
from cohort_files import format_adni_path, format_table, get_decisions, get_rows, match_names

from brainpace import CohortOptions, InputError
from brainpace.data.cohort_table import inherit_options, read_keyed_table
from brainpace.io.tables import parse_numeric_column

DXSUM = """PHASE,PTID,RID,VISCODE,VISCODE2,EXAMDATE,DIAGNOSIS,ID
ADNI1,002_S_0295,295,bl,bl,2006-04-18,2,1
ADNI2,002_S_0295,295,v06,m12,2007-05-25,3,2
ADNI1,002_S_0413,413,bl,bl,2006-05-02,1,3
ADNI1,002_S_0413,413,m06,m06,2006-11-02,-4,4
"""
MMSE = """RID,VISCODE,VISCODE2,VISDATE,MMSCORE,ID
295,sc,sc,2006-04-01,27,7
295,v06,m12,2007-05-24,19,8
413,sc,sc,2006-04-20,-1,9
"""
ADNI_NAMES = [
    format_adni_path("002_S_0295", "2006-04-20", 1),
    format_adni_path("002_S_0295", "2007-05-20", 2),
    format_adni_path("002_S_0413", "2006-05-02", 3),
]
VISIT_ROWS = [(2 * n + v, f"P{n}", v, ("CN", "AD")[n % 2]) for n in range(6) for v in (1, 2)]


@pytest.fixture
def load(tmp_path):
    return functools.partial(match_names, tmp_path)


def format_visit_table(header):
    """Return a table with a row key, a participant and a path, and the paths."""
    rows = [(*row, f"{row[0]}.1D") for row in VISIT_ROWS]
    return format_table(f"{header},dx,path", rows), [row[-1] for row in rows]


def read_scores(tmp_path, id_column, name, values, **options):
    ids = {"subject": "P{}", "PTID": "002_S_{:04}", "participant_id": "sub-ADNI002S{:04}"}
    rows = [(ids[id_column].format(index), value) for index, value in enumerate(values)]
    (tmp_path / "t.csv").write_text(format_table(f"{id_column},{name}", rows))
    table = read_keyed_table(tmp_path / "t.csv", CohortOptions(**options)).table
    return [None if np.isnan(value) else value for value in parse_numeric_column(table, name)]


@pytest.mark.parametrize("name", ["patient_id", "Patient No.", "person", "SubjID", "MRN", "RID"])
def test_id_column_prefers_participant_to_row_key(load, name):
    cohort, errors = load(*format_visit_table(f"id,{name},visit"))
    assert (cohort.scans["person"].nunique(), errors) == (6, [])
    assert get_decisions(cohort)["id_column"] == name


@pytest.mark.parametrize(
    "header", ["id,who,visit", "id,donor_tag,x", "subject_id,patient_id,visit", "ID,hospitalID,x"]
)
def test_id_column_raises_on_conflicting_evidence(load, header):
    with pytest.raises(InputError, match=f"{header.split(',')[1]}.*`id_column`"):
        load(*format_visit_table(header))
    cohort, _ = load(*format_visit_table(header), id_column=header.split(",")[1])
    assert cohort.scans["person"].nunique() == 6


def test_id_column_accepts_plain_id_beside_categories(load):
    rows = [(n, ("yes", "no")[n % 2], f"S{n % 4}", 60 + n // 2, "CN") for n in range(12)]
    cohort, _ = load(format_table("id,patient,site_id,age,dx", rows), ["1.nii"])
    assert get_decisions(cohort)["id_column"] == "id"


@pytest.mark.parametrize(("name", "expected"), [("1.nii", "id"), ("A7.nii", "patient_id")])
def test_id_column_follows_files_among_equivalent_columns(load, name, expected):
    cohort, _ = load("id,patient_id,dx\n1,A7,CN\n2,A8,AD\n", [name])
    assert get_decisions(cohort)["id_column"] == expected


def test_session_column_is_the_one_that_distinguishes_rows(load):
    cohort, _ = load("subject,session,visit,dx\nP1,1,bl,CN\nP1,1,m12,AD\n", ["P1_m12.nii"])
    assert get_rows(cohort, "session_id", "label") == [("m12", "AD")]


def test_conflicting_site_columns_raise(load):
    table = "subject,site,site_id,dx\nP1,A,1,CN\nP2,A,2,AD\nP3,B,2,AD\n"
    with pytest.raises(InputError, match="`site_column`"):
        load(table, ["P1.nii"])
    assert load(table, ["P1.nii"], site_column="none")[0].site_names == ()


def test_stored_decisions_apply_where_the_table_has_the_column(load):
    stored = load("subject,group\nP1,CN\n", ["P1.nii"])[0].decisions
    cohort, _ = load("subject,dx,group\nP1,x,AD\n", ["P1.nii"], stored=stored, labelled=False)
    assert get_rows(cohort, "label") == [("AD",)]
    cohort, _ = load("participant_id,dx\nP1,CN\n", ["P1.nii"], stored=stored, labelled=False)
    assert get_rows(cohort, "label") == [("CN",)]


def test_inherit_options_takes_only_columns_that_exist(tmp_path):
    (tmp_path / "t.csv").write_text("code,outcome,IQ\nP1,CN,90\n")
    stored = CohortOptions(
        "outcome", id_column="code", site_column="city", missing_values=("IQ=0", "BMI=0")
    )
    actual = inherit_options(CohortOptions(label="IQ"), stored, [tmp_path / "t.csv"])
    assert actual == CohortOptions("IQ", id_column="code", missing_values="IQ=0")


def test_classes_are_merged_filtered_and_ordered(load):
    table = "id,dx,age\n1,CN,70\n2,emci,70\n3,LMCI,70\n4,SMC,70\n5,cn,50\n6,Cn,70\n7,CN,70\n"
    options = {"classes": ("MCI=EMCI+LMCI", "CN"), "where": ("age>=60", "id!=7")}
    cohort, _ = load(table, [f"{number}.nii" for number in range(1, 8)], **options)
    assert list(cohort.scans["person"]) == ["1", "2", "3", "6"]
    assert (cohort.classes, list(cohort.labels), cohort.positive) == (
        ("MCI", "CN"),
        [1, 0, 0, 1],
        0,
    )


def test_group_column_links_participants(load):
    table = "subject,family_id,dx\nP1,F1,CN\nP2,,AD\nP3,f1,AD\nP4,,CN\n"
    names = [f"P{number}.nii" for number in range(1, 5)]
    assert list(load(table, names, group_column="family_id")[0].group_indices) == [0, 1, 0, 2]
    ungrouped, _ = load(table.replace("f1", "F1"), names)
    assert list(ungrouped.group_indices) == [0, 1, 2, 3]
    assert any("family_id" in decision.reason for decision in ungrouped.decisions)


@pytest.mark.parametrize(
    ("id_column", "name", "values", "expected"),
    [
        ("subject", "IQ", [75, -999, "-999.0", 120], [75, None, None, 120]),
        ("subject", "IQ", [75, 999, 99, -99], [75, None, 99, None]),
        ("subject", "z", [-1.5, -999, -4, -1], [-1.5, None, -4, -1]),
        ("subject", "volume", [999, 1210, -999], [999, 1210, None]),
        ("subject", "offset", [-999, -1400, 30], [-999, -1400, 30]),
        ("subject", "MMSE", [28, -1], [28, -1]),
        ("subject", "ratio", [0.5, "#DIV/0!"], [0.5, None]),
        ("PTID", "MMSE", [28, -1, -4], [28, None, None]),
        ("participant_id", "MMSE", [28, "-1.0", "-4.0"], [28, None, None]),
        ("PTID", "score", [-1, -4, -2, 3], [-1, -4, -2, 3]),
        ("PTID", "RAVLT_forgetting", [-1, 5], [-1, 5]),
        ("PTID", "score", [-0.31, 1.2, -4, -4], [-0.31, 1.2, None, None]),
    ],
)
def test_missing_codes_are_decided_by_column(tmp_path, id_column, name, values, expected):
    assert read_scores(tmp_path, id_column, name, values) == expected


def test_missing_values_option_overrides_inference(tmp_path):
    values = [0, -1, -999, 28]
    read = functools.partial(read_scores, tmp_path, "PTID", "MMSE", values)
    assert read(missing_values=("auto", "mmse=0")) == [None, None, None, 28]
    assert read(missing_values="-999") == [0, -1, None, 28]
    assert read(missing_values="none") == values


def test_missing_codes_are_filtered_and_reused(load):
    table = "PTID,dx,IQ,score\n002_S_0001,CN,75,-2\n002_S_0002,AD,-999,-1\n"
    names = ["002_S_0001.nii", "002_S_0002.nii"]
    for condition in ("IQ<80", "IQ!=-999"):
        cohort, _ = load(table, names, where=condition)
        assert get_rows(cohort, "label") == [("CN",)]
    new, _ = load("PTID,dx,score\n002_S_0002,AD,-1\n", names, stored=cohort.decisions)
    assert list(new.table.cells["score"]) == ["-1"]
    with pytest.raises(InputError, match="no column 'BMI'"):
        load(table, names, missing_values="BMI=0")


@pytest.mark.parametrize("order", [("dxsum.csv", "mmse.csv"), ("mmse.csv", "dxsum.csv")])
def test_dxsum_is_decoded_and_joined_with_mmse(load, order):
    tables = {name: {"dxsum.csv": DXSUM, "mmse.csv": MMSE}[name] for name in order}
    cohort, errors = load(tables, ADNI_NAMES)
    assert (list(cohort.scans["label"]), errors) == (["MCI", "AD", "CN"], [])
    np.testing.assert_array_equal(parse_numeric_column(cohort.table, "MMSCORE"), [27, 19, np.nan])


def test_dxsum_codes_are_kept_if_options_name_them(load):
    cohort, _ = load(DXSUM, ADNI_NAMES, classes=("1", "3"), positive="3")
    assert cohort.classes == ("1", "3")
    assert load(DXSUM, ADNI_NAMES, stored=cohort.decisions)[0].classes == ("1", "2", "3")
    assert load(DXSUM.replace("DIAGNOSIS", "group"), ADNI_NAMES)[0].classes == ("1", "2", "3")


def test_join_by_nearest_day_and_by_participant(load):
    tables = {
        "demographics.csv": "OASISID;age\nOAS1;65,125\nOAS2;70,5\n",
        "scores.csv": "OASISID,days_to_visit,MMSE\nOAS1,10,29\nOAS1,700,21\nOAS2,400,30\n",
        "dx.csv": "OASISID,days_to_visit,dx,cdr\nOAS1,0,CN,0\nOAS1,720,AD,0.5\nOAS2,0,CN,0\n",
    }
    cohort, _ = load(tables, ["OAS1_MR_d0005.nii", "OAS1_MR_d0730.nii", "OAS2_MR_d0000.nii"])
    assert get_rows(cohort, "label", "age") == [("CN", 65.125), ("AD", 65.125), ("CN", 70.5)]
    assert list(cohort.table.cells["MMSE"]) == ["29", "21", ""]


def test_join_keeps_labelled_participant_who_lacks_scores(load):
    tables = {
        "labels.csv": "subject,dx\nP1,CN\nP2,AD\n",
        "scores.csv": "subject,visit,MMSE\nP1,1,29\nP1,2,27\n",
    }
    cohort, _ = load(tables, ["sub-P1_ses-1.nii", "sub-P1_ses-2.nii", "sub-P2_ses-1.nii"])
    assert list(cohort.scans["label"]) == ["CN", "CN", "AD"]
    assert list(cohort.table.cells["MMSE"]) == ["29", "27", ""]


def test_join_empties_score_on_which_repeated_rows_disagree(load):
    tables = {"a.csv": "subject,dx\nP1,CN\n", "b.csv": "subject,MMSE,sex\nP1,29,F\nP1,20,F\n"}
    cohort, _ = load(tables, ["P1.nii"])
    assert cohort.table.cells[["MMSE", "sex"]].to_numpy().tolist() == [["", "F"]]
    assert any("MMSE is empty" in decision.reason for decision in cohort.decisions)


@pytest.mark.parametrize(
    ("second_table", "cause"),
    [
        ("subject,visit,dx\nP1,a,AD\n", "conflicting value of dx"),
        ("subject,visit,MMSE\nQ1,a,29\n", "No row of"),
        ("subject,date,MMSE\nP1,2010-01-01,29\nP1,2012-01-01,20\n", "`date_column`"),
    ],
)
def test_join_raises_on_conflict(load, second_table, cause):
    tables = {"a.csv": "subject,visit,dx\nP1,a,CN\nP1,b,CN\n", "b.csv": second_table}
    with pytest.raises(InputError, match=cause):
        load(tables, ["P1_a.nii"])


def test_format_1_defaults_keep_cells_and_labels(load):
    """Resuming compares hashes of the cells, as the release that wrote format 1 read them."""
    table = DXSUM.replace(",3,2", ",3,-999").replace(",1,3", ",1,-1")
    cohort, _ = load(table, ADNI_NAMES, **CohortOptions.FORMAT_1_DEFAULTS)
    assert list(cohort.scans["label"]) == ["2", "3", "1"]
    assert list(cohort.table.cells["ID"]) == ["1", "-999", ""]


@pytest.mark.parametrize(
    ("table", "names", "expected"),
    [
        ("id,dx\n7,CN\n", ["7/session_1/scan.nii"], ("7", "")),
        ("id,dx\n7,CN\n", ["7_20100314.nii"], ("7", "")),
        ("id,dx\n7,CN\n", ["7_2010-03-14.nii"], ("7", "2010-03-14")),
        ("id,dx\n7,CN\n", ["7.nii", "mwp17.nii", "mwp27.nii"], ("7", "")),
        ("id,timepoint,dx\n7,baseline,CN\n", ["sub-7_ses-bl.nii"], ("7", "ses-bl")),
        ("id,session_id,dx\n7,d0019,CN\n", ["sub-7_ses-d0019.nii"], ("7", "d0019")),
        ("id,patient_id,dx,path\n7,A1,CN,A1.nii\n", ["A1.nii"], ("7", "")),
    ],
)
def test_scan_keys_equal_those_of_format_1(load, table, names, expected):
    cohort, errors = load(table, names)
    assert (get_rows(cohort, "person", "session_id"), errors) == ([expected], [])


def test_path_names_visits_if_a_participant_has_several(load):
    cohort, _ = load("id,dx\n7,CN\n", ["7/session_1/scan.nii", "7/session_2/scan.nii"])
    assert list(cohort.scans["session_id"]) == ["session_1", "session_2"]
