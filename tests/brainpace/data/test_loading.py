"""Matching files to rows, in the layouts of ADNI, BIDS, Clinica, OASIS-3 and ABIDE."""

import functools

import pytest
from cohort_files import (
    format_adni_path,
    format_table,
    get_decisions,
    get_left_out_files,
    get_rows,
    match_names,
)

from brainpace import CohortOptions, InputError
from brainpace.data.loading import read_cohort
from brainpace.data.sources import Source, list_files
from brainpace.data.validation import print_cohort_summary

ADNIMERGE = """RID,PTID,VISCODE,EXAMDATE,DX_bl,DX,MMSE
295,002_S_0295,bl,2006-04-18,LMCI,MCI,28
295,002_S_0295,m03,2006-07-01,LMCI,,
295,002_S_0295,m12,2007-05-25,LMCI,Dementia,-1
10413,002_S_10413,bl,2006-05-02,CN,CN,29
"""
TWO_PARTICIPANTS = "participant_id,dx\nP1,CN\nP2,AD\n"


@pytest.fixture
def load(tmp_path):
    return functools.partial(match_names, tmp_path)


def format_adni_paths(*dates):
    return [format_adni_path("002_S_0295", date, index) for index, date in enumerate(dates)]


def test_dated_scan_takes_label_of_nearest_visit(load):
    names = format_adni_paths("2006-04-28", "2007-05-20", "2009-01-01")
    cohort, errors = load(ADNIMERGE, [*names, format_adni_path("002_S_10413", "2006-05-02", 9)])
    expected = [("bl", "CN", 0), ("bl", "MCI", 10), ("m12", "Dementia", -5)]
    assert (get_rows(cohort, "session_id", "label", "gap_days"), errors) == (expected, [])
    assert get_left_out_files(cohort) == {names[2]: "no visit within 90 days"}
    assert cohort.classes[cohort.positive] == "Dementia"


def test_dated_scan_skips_nearest_visit_without_label(load):
    cohort, _ = load(ADNIMERGE, format_adni_paths("2006-06-20"))
    assert get_rows(cohort, "session_id", "label", "gap_days") == [("bl", "MCI", 63)]
    names = format_adni_paths("2006-04-20", "2006-06-20")
    cohort, errors = load(ADNIMERGE, names)
    assert (get_rows(cohort, "gap_days"), errors) == ([(2,)], [])
    assert get_left_out_files(cohort) == {names[1]: "its nearest visit has no label"}


def test_dated_scan_never_skips_nearest_visit_of_another_class(load):
    table = "PTID,EXAMDATE,DX\n002_S_0295,2006-04-18,CN\n002_S_0295,2006-06-18,MCI\n"
    with pytest.raises(InputError, match="not in `classes`"):
        load(table, format_adni_paths("2006-06-10"), classes="CN")


@pytest.mark.parametrize("date", ["14.03.2010", "3/14/10", "14-Mar-2010", "20100314", "40251"])
def test_dated_scan_needs_dated_row(load, date):
    table = f"participant_id,scan_date,dx\nP1,{date},CN\nP2,,AD\nP3,{date},AD\n"
    cohort, _ = load(table, ["P1_20100320.nii", "P2_20100320.nii", "P3_20140320.nii"])
    assert get_rows(cohort, "participant_id", "gap_days") == [("P1", 6)]


def test_ambiguous_date_format_raises(load):
    with pytest.raises(InputError, match=r"row 2.*day-first"):
        load("PTID,EXAMDATE,DX\n002_S_0295,04/05/2006,CN\n", format_adni_paths("2006-04-05"))


def test_image_search_export_matches_by_image_id(load):
    table = "Image Data ID,Subject,Group,Visit,Acq Date\n"
    table += "I1,002_S_0295,CN,v1,4/5/2006\nI2,002_S_0295,AD,v2,4/6/2006\n"
    cohort, _ = load(table, [format_adni_path("002_S_0295", "2006-04-05", 2)])
    assert get_rows(cohort, "session_id", "label") == [("v2", "AD")]


@pytest.mark.parametrize("dropped_column", ["RID", "PTID"])
def test_caps_files_match_adni_table(load, dropped_column):
    tail = "trc-18FFDG_space-MNI152NLin2009cSym_desc-Crop_res-1x1x1_suvr-pons2_pet.nii.gz"
    names = [
        f"subjects/sub-ADNI002S0295/{session}/pet_linear/sub-ADNI002S0295_{session}_{tail}"
        for session in ("ses-M000", "ses-M012")
    ]
    cohort, _ = load(ADNIMERGE.replace(dropped_column, "other"), names)
    assert get_rows(cohort, "session_id", "label") == [("bl", "MCI"), ("m12", "Dementia")]


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("days_to_visit", ("0", "339", "1500")),
        ("session_id", ("d0000", "d0339", "d1500")),
        ("OASIS_session_label", [f"OAS30001_UDSb4_d{day:04}" for day in (0, 339, 1500)]),
    ],
)
def test_oasis_days_match_nearest_visit(load, column, values):
    rows = zip(["OAS30001"] * 3, values, ["CN", "MCI", "AD"], strict=True)
    names = [
        f"OAS30001_MR_d{day}/anat2/sub-OAS30001_ses-d{day}_T1w.nii.gz"
        for day in ("0029", "0757", "1480")
    ]
    cohort, _ = load(format_table(f"OASISID,{column},dx", rows), names)
    expected = [("ses-d0029", "CN", 29), ("ses-d1480", "AD", -20)]
    assert sorted(get_rows(cohort, "session_id", "label", "gap_days")) == expected


def test_bids_sessions_files_give_labels_and_may_be_empty(load, tmp_path):
    header = "session_id\tdiagnosis\n"
    for number, text in enumerate([header + "ses-a\tCN\nses-b\tAD\nses-c\tn/a\n", header, ""], 1):
        (tmp_path / f"sub-{number}").mkdir()
        (tmp_path / f"sub-{number}/sub-{number}_sessions.tsv").write_text(text)
    names = [f"sub-{n}/ses-{s}/pet/sub-{n}_ses-{s}_pet.nii.gz" for n in (1, 2, 3) for s in "abc"]
    table = {"participants.tsv": "participant_id\tsex\nsub-1\tF\nsub-2\tM\nsub-3\tM\n"}
    expected = [("ses-a", "CN", "F"), ("ses-b", "AD", "F")]
    assert get_rows(load(table, names)[0], "session_id", "label", "sex") == expected


def test_abide_matches_by_id_with_autism_positive(load):
    table = "SUB_ID,FILE_ID,DX_GROUP\n50772,no_filename,1\n50773,KKI_0050773,2\n50774,x,2\n"
    cohort, _ = load(table, ["KKI_0050772_rois_aal.1D", "UM_1_0050773_rois_aal.1D"], classes=(2, 1))
    assert cohort.classes[cohort.positive] == "1"
    assert cohort.left_out.to_numpy().tolist() == [["row", "50774 (row 4)", "no file"]]


@pytest.mark.parametrize(
    ("baseline", "follow_up", "template"),
    [
        ("bl", "m48", "{}_{}.nii"),
        ("pre", "post", "{1}/{0}.nii"),
        ("early", "late", "scan_{}_{}.nii"),
        ("V1", "V2", "{}/{}/scan.nii"),
        ("1", "2", "{}_visit{}.nii"),
        ("T1", "T2", "{}_{}.nii"),
        ("1", "2", "{}_{}.nii"),
        ("1", "2", "{}_MR{}/RAW/mpr-1.hdr"),
        ("1", "2", "sub-{}_tp-{}_T1w.nii"),
        ("1", "2", "{}_rest_{}.1D"),
    ],
)
def test_follow_up_scan_never_takes_baseline_label(load, baseline, follow_up, template):
    """P0 has a baseline row only. The others convert."""
    ids = [f"P{number}" for number in range(8)]
    rows = [(i, baseline, "CN") for i in ids] + [(i, follow_up, "AD") for i in ids[1:]]
    names = [template.format(i, follow_up) for i in ids]
    names += [template.format(i, baseline) for i in ids[1:]]
    cohort, errors = load(format_table("participant_id,visit,dx", rows), names)
    expected = {(template.format(i, visit), label) for i, visit, label in rows[1:]}
    assert (set(get_rows(cohort, "file", "label")), errors) == (expected, [])
    assert get_left_out_files(cohort) == {names[0]: "no row for its visit"}


@pytest.mark.parametrize("name", ["P1_m48.nii", "P1_followup.nii", "sub-P1_ses-2_T1w.nii"])
def test_visit_absent_from_table_raises_about_visits(load, name):
    table = "participant_id,visit,dx\nP1,bl,CN\n"
    with pytest.raises(InputError, match=r"none matches a visit.*`session_column`"):
        load(table, [name])
    assert get_rows(load(table, [name], session_column="none")[0], "label") == [("CN",)]


@pytest.mark.parametrize(
    "template",
    ["{}.nii", "{}_run-2.nii", "{}_smooth_2.nii", "{}/2/scan.nii", "{}_2010-02-01.nii"],
)
def test_other_number_is_not_a_visit(load, template):
    rows = [(f"P{n}", visit, label) for n in range(4) for visit, label in ((1, "CN"), (2, "AD"))]
    table, names = (
        format_table("subject,visit,dx", rows),
        [template.format(r[0]) for r in rows[::2]],
    )
    with pytest.raises(InputError, match=r"could be any of rows 2, 3.*`path_pattern`"):
        load(table, names)
    cohort, _ = load(table, names, where="visit=2")
    assert set(cohort.scans["label"]) == {"AD"}


@pytest.mark.parametrize(
    ("second_label", "options"), [("", {}), ("MCI", {"classes": "CN"}), ("MCI", {"where": "dx=CN"})]
)
def test_scan_without_visit_does_not_take_only_usable_row(load, second_label, options):
    with pytest.raises(InputError, match="could be any of rows 2, 3"):
        load(f"subject,visit,dx\nP1,a,CN\nP1,b,{second_label}\n", ["P1.nii"], **options)


def test_path_pattern_settles_ambiguous_names_and_is_reused(load):
    table = "subject,visit,dx\n1,1,CN\n1,2,AD\n2,1,CN\n2,2,CN\n"
    cohort, errors = load(table, ["2_1.nii", "1_2.nii"], path_pattern="{visit}_{participant}")
    assert (get_rows(cohort, "person", "label"), errors) == ([("1", "AD"), ("2", "CN")], [])
    new, _ = load(None, ["3_17.nii"], stored=cohort.decisions)
    assert get_rows(new, "participant_id", "session_id") == [("17", "3")]
    assert get_rows(load(None, ["x.nii"], stored=cohort.decisions)[0], "participant_id") == [("x",)]
    with pytest.raises(InputError, match="fits no path"):
        load(table, ["2_1.nii"], path_pattern="scan_{participant}")


def test_path_column_matches_with_either_slash(load):
    table = "id,dx,path\n1,a,x\\first.nii\n1,b,x/second.nii\n2,a,\n"
    cohort, _ = load(table, ["x/first.nii", "x/second.nii"])
    assert get_rows(cohort, "file", "label") == [("x/first.nii", "a"), ("x/second.nii", "b")]


@pytest.mark.parametrize(
    ("table", "names", "cause"),
    [
        ("id,dx\n1,a\n", ["1.nii", "1.nii.gz"], "2 files for one scan"),
        ("id,dx\n1,a\n001,b\n", ["1.nii"], "two values of label"),
        ("id,dx,path\n1,a,1.nii\n2,b,gone.nii\n", ["1.nii"], "row 3: there is no file gone.nii"),
        ("id,dx,path\n1,a,1.nii\n2,b,1.nii\n", ["1.nii"], "rows 2, 3: both name 1.nii"),
        ("subject,dx\nP1_bl,a\nP1_m12,a\n", ["P1_bl.nii", "P1_m12.nii"], "visits of P1"),
        ("id,dx,path\n1,a,P7_v1.nii\n2,a,P7_v2.nii\n", ["P7_v1.nii", "P7_v2.nii"], "visits of P7"),
        ("id,dx\n1,a\n2,b\n", ["1.nii", "1_2.nii"], "names several participants"),
        (
            "id,dx,path\n1,a,sub-7_ses-1.nii\n2,a,sub-7_ses-2.nii\n",
            ["sub-7_ses-1.nii", "sub-7_ses-2.nii"],
            "`id_column`",
        ),
    ],
)
def test_conflict_is_a_validation_error(load, table, names, cause):
    assert cause in "".join(load(table, names)[1])


@pytest.mark.parametrize(
    ("template", "first", "second"),
    [
        ("sub-{}_acq-{}_pet_space-MNI_pet.nii.gz", "fdg", "av45"),
        ("sub-{}_acq-{}_pet.nii.gz", "ucbj", "dasb"),
        ("sub-{}_ce-{}_T1w.nii.gz", "gad", "none"),
        ("sub-{}_T1w_modulated-{}_probability.nii.gz", "on", "off"),
        ("sub-{}_reg-{}_timeseries.1D", "default", "noGSR"),
        ("sub-{}_smoothing-{}_timeseries.1D", "4", "8"),
        ("sub-{}_{}.nii", "T1w", "FLAIR"),
        ("{1}{0}.nii", "mwp1", "mwp2"),
        ("{1}{0}.nii", "smwc1", "mwc1"),
        ("{1}sub-{0}_T1w.nii", "c1", "wc1"),
        ("{}/{}anat.nii", "mwp1", "mwp2"),
        ("{}_{}.nii", "FDG", "florbetapir"),
        ("{1}/{0}.nii", "T1", "PET"),
        ("{}/{}/2010-03-14_10_15_16.0/I1/scan.nii", "MPR__GradWarp", "MPR__GradWarp__N3"),
    ],
)
def test_mixed_image_types_raise(load, template, first, second):
    names = [template.format("P1", first), template.format("P2", second)]
    with pytest.raises(InputError, match=r"several types.*`files`"):
        load(TWO_PARTICIPANTS, names)
    with pytest.raises(InputError, match="several types"):
        load(
            TWO_PARTICIPANTS.replace("dx", "dx,path")
            .replace("CN", f"CN,{names[0]}")
            .replace("AD", f"AD,{names[1]}"),
            names,
        )
    assert len(load(TWO_PARTICIPANTS, names, mix_image_types=True)[0]) == 2
    assert len(load(TWO_PARTICIPANTS, [names[0], template.format("P2", first)])[0]) == 2


@pytest.mark.parametrize(
    ("template", "first", "second"),
    [
        ("{}/{}/2010-03-14_10_15_16.0/I1/scan.nii", "MPRAGE", "MP-RAGE"),
        ("{}/{}/2010-03-14_10_15_16.0/I1/scan.nii", "MP-RAGE_REPEAT", "MPRAGE_GRAPPA2"),
        ("sub-{}_acq-{}_T1w.nii", "siemens", "philips"),
        ("sub-{}_run-{}_T1w.nii", "1", "2"),
        ("sub-{}_trc-{}_pet.nii", "fdg", "FDG"),
        ("{1}/{0}.nii", "controls", "patients"),
        ("{}_{}.nii", "T1", "mprage"),
    ],
)
def test_variants_of_one_image_type_are_accepted(load, template, first, second):
    cohort, errors = load(
        TWO_PARTICIPANTS, [template.format("P1", first), template.format("P2", second)]
    )
    assert (len(cohort), errors) == (2, [])


def test_stored_run_refuses_other_modality_or_tracer(load):
    stored = load(TWO_PARTICIPANTS, ["sub-P1_trc-18FFDG_pet.nii"])[0].decisions
    assert len(load(None, ["a_FDG.nii", "b.nii"], stored=stored)[0]) == 2
    for name, cause in (("sub-1_T1w.nii", "modality T1"), ("a_AV45.nii", "tracer AV45")):
        with pytest.raises(InputError, match=cause):
            load(None, [name], stored=stored)


@pytest.mark.parametrize("table", [None, TWO_PARTICIPANTS])
def test_nifti_and_analyze_copies_count_once(load, table):
    cohort, errors = load(table, ["P1.nii", "analyze/P1.hdr", "analyze/P2.hdr"])
    assert (list(cohort.scans["file"]), errors) == (["P1.nii", "analyze/P2.hdr"], [])
    assert get_left_out_files(cohort) == {"analyze/P1.hdr": "a copy in another format"}


def test_ids_are_not_truncated_without_table(load, tmp_path):
    names = ["NYU_201.1D", "sub-NYU_202_timeseries.1D", "sub-P-17.1D", "sub-x1_ses-2_3.1D"]
    expected = [("NYU_201", ""), ("sub-NYU_202", ""), ("sub-P-17", ""), ("sub-x1", "ses-2")]
    assert get_rows(load(None, names)[0], "participant_id", "session_id") == expected
    row_ids = {"row 2": ("NYU_201", "bl"), "row 3": ("a/b.c", ""), "row 4": ("P-17", "")}
    cohort, _ = read_cohort(
        None, [Source(tmp_path, list(row_ids), False, row_ids)], CohortOptions()
    )
    assert get_rows(cohort, "participant_id", "session_id") == list(row_ids.values())


@pytest.mark.parametrize(
    ("row_ids", "expected"),
    [
        ([("0050772", "bl"), ("50773", "m12"), ("old_50774", "bl")], ["CN", "AD"]),
        ([("Caltech_0050772", ""), ("UM_1_0050774", "")], ["CN", "MCI"]),
        ([("sub-50772_ses-M00", ""), ("sub-50773_ses-M12", "")], ["CN", "AD"]),
    ],
)
def test_feature_table_rows_match_by_their_cells(tmp_path, row_ids, expected):
    table = "SUB_ID,visit,dx\n50772,bl,CN\n50773,bl,CN\n50773,m12,AD\n50774,bl,MCI\n"
    (tmp_path / "cohort.csv").write_text(table)
    by_name = {f"row {index}": cells for index, cells in enumerate(row_ids)}
    source = Source(tmp_path / "features.csv", list(by_name), row_ids=by_name)
    cohort, errors = read_cohort(tmp_path / "cohort.csv", [source], CohortOptions())
    assert (list(cohort.scans["label"]), errors) == (expected, [])


@pytest.mark.parametrize(
    ("optional_flags", "expected"),
    [((False, False, False), "3"), ((False, True, False), "13"), ((True, True, False), "123")],
)
def test_optional_source_may_lack_a_scan(tmp_path, optional_flags, expected):
    (tmp_path / "cohort.csv").write_text("id,dx\n1,CN\n2,AD\n3,AD\n4,CN\n5,CN\n")
    contents = [("sub-{}_ses-a.1D", "135"), ("{}.1D", "235"), ("{}.npy", "1234")]
    sources = [
        Source(tmp_path, [template.format(i) for i in ids], is_optional)
        for (template, ids), is_optional in zip(contents, optional_flags, strict=True)
    ]
    cohort, _ = read_cohort(tmp_path / "cohort.csv", sources, CohortOptions())
    assert get_rows(cohort, "file", "file_2", "file_3") == [
        tuple(template.format(i) if i in ids else "" for template, ids in contents)
        for i in expected
    ]


def test_list_files_applies_filters_and_skips_runs(tmp_path):
    for name in (
        "a/1_fdg.nii",
        "a/2_av45.nii",
        "3_fdg.NII",
        ".x/4.nii",
        "run/5.nii",
        "run/run.json",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert list_files(tmp_path, (".nii",), CohortOptions(exclude="av45")) == [
        "3_fdg.NII",
        "a/1_fdg.nii",
    ]
    assert list_files(tmp_path, (".nii",), CohortOptions(files="a/*fdg")) == ["a/1_fdg.nii"]


def test_summary_prints_every_decision(load, capsys):
    cohort, _ = load(ADNIMERGE, format_adni_paths("2006-04-28"), where="MMSE>0")
    assert get_decisions(cohort) == {
        "id_column": "PTID",
        "session_column": "VISCODE",
        "date_column": "EXAMDATE",
        "missing_values": "-1 in MMSE",
        "label": "DX",
        "site_column": "",
        "participant_match": "a marked ID (sub-, or ADNI's form)",
        "visit_match": "the nearest labelled visit by date",
        "image_type": "FDG",
        "modality": "PET",
        "tracer": "FDG",
    }
    print_cohort_summary(cohort)
    output = capsys.readouterr().out
    assert all(f"{name}: {value or 'none'} (" in output for name, value, _ in cohort.decisions)
    assert "fails --where MMSE>0" in output
