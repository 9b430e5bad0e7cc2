"""Path parsing, and the cohort-wide decision on where the ID is."""

import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from brainpace import InputError
from brainpace.data.inference.participants import match_participants
from brainpace.data.inference.paths import compile_path_pattern, parse_path

DATES = st.dates(datetime.date(1990, 1, 1), datetime.date(2035, 12, 31))
DATE_FORMATS = ["%Y-%m-%d", "%Y_%m_%d", "%Y.%m.%d", "%Y/%m/%d", "%Y%m%d", "%d-%m-%Y", "%d%b%Y"]
LAYOUTS = [
    "sub-{id}_ses-{n}_T1w.nii.gz",
    "NYU_{id}_rois_cc200.1D",
    "{site}_{id}_rois_aal.1D",
    "{id}/run-{n}/scan.nii",
    "ROISignals_{id}.mat",
    "{id}/MPRAGE/{date}_09_{n:02}_45.0/I9{n}/scan.nii",
    "{date}_{id}.nii",
    "{id}_{date}.nii",
    "batch_{n}/{id}.nii",
    "site{n}/{id}/{n}/scan_{id}.nii",
    "{id}_{n}_Schaefer_100.npy",
    "mwp1{id}.nii",
    "s6wc2{id}_T1.nii",
    "{id}/{n}-{n}-2010_0{n}-30/scan.nii",
]


def match_keys(names, known_ids, **options):
    known_keys = {str(known_id) for known_id in known_ids}
    matching = match_participants([parse_path(name) for name in names], known_keys, **options)
    return [mention and mention.key for mention in matching.mentions], matching


@given(st.text("sub-_/.0129ISTdesrun é", max_size=40))
def test_parse_path_returns_ordered_substrings(name):
    path = parse_path(name)
    spans = [*path.words, *path.participants, *path.entities, path.session, path.date, path.day]
    assert all(path.stem[span.start : span.end] == span.text for span in filter(None, spans))
    assert all(a.end <= b.start for a, b in zip(path.words, path.words[1:], strict=False))


@given(
    DATES,
    st.sampled_from(DATE_FORMATS),
    st.sampled_from(["{}/scan.nii", "x_{}.1D", "x/{}_13_05_59.0/y.nii", "{}T130559_x.nii"]),
)
def test_date_is_one_word_and_never_an_id(date, date_format, template):
    text = date.strftime(date_format)
    assert parse_path(template.format(text)).date.text == text
    assert match_keys([template.format(text)], range(2100))[0] == [None]


@pytest.mark.parametrize("layout", LAYOUTS)
@given(
    ids=st.lists(st.integers(1, 40), min_size=9, max_size=14, unique=True),
    width=st.integers(0, 7),
    data=st.data(),
)
def test_match_participants_ignores_other_numbers(layout, ids, width, data):
    """The table has IDs 1 to 100, so the other numbers are IDs too. 900 has no row."""
    date_format = "%Y-%m-%d" if "MPRAGE" in layout else data.draw(st.sampled_from(DATE_FORMATS))
    names = [
        layout.format(
            id=str(number).zfill(width),
            n=data.draw(st.integers(1, 3)),
            date=data.draw(DATES).strftime(date_format),
            site=data.draw(st.sampled_from(["NYU", "UM_1", "CMU_a", "Leuven_2"])),
        )
        for number in [*ids, 900]
    ]
    actual, matching = match_keys(names, range(1, 101))
    assert (actual, matching.errors) == ([*map(str, ids), None], {})


@given(st.permutations(range(1, 9)))
def test_match_participants_reports_two_plausible_positions(ids):
    names = [f"{index}_{number}.nii" for index, number in enumerate(ids, 1)]
    actual, matching = match_keys(names, range(1, 9))
    assert actual == [str(n) if n == index else None for index, n in enumerate(ids, 1)]
    assert len(matching.errors) == actual.count(None)
    assert all("`path_pattern`" in error for error in matching.errors.values())


def test_match_participants_uses_stored_rule_for_a_tie():
    rule = match_keys([f"1_{number}.nii" for number in range(1, 9)], range(1, 9))[1].rule
    assert match_keys(["1_5.nii"], range(1, 9))[0] == [None]
    assert match_keys(["1_5.nii"], range(1, 9), stored_rule=rule)[0] == ["5"]


def test_match_participants_accepts_several_layouts_but_no_stray_number():
    names = [*(f"{n}_scan.nii" for n in range(4, 9)), "old/x_1_y.nii", "old/x_2_y.nii"]
    names += ["masks/of/grey_3.nii"]
    assert match_keys(names, range(1, 9))[0] == [*"4567812", None]


def test_match_participants_prefers_id_that_the_path_repeats():
    """AIBL's file names have a slice number, which may vary as much as the ID."""
    ids = [*range(4, 13), 900]
    names = [f"{i}/MPRAGE/AIBL_{i}_MR_{index % 7 + 1}_S6.nii" for index, i in enumerate(ids)]
    actual, matching = match_keys(names, range(1, 13))
    assert (actual, matching.errors) == ([*map(str, ids[:-1]), None], {})


def test_match_participants_reports_directory_that_contradicts_file_name():
    names = [f"P{n}/P{n}_T1.nii" for n in range(1, 6)] + ["P6/P7_T1.nii", "sub-P8/sub-P9.nii"]
    actual, matching = match_keys(names, [f"p_{n}" for n in range(1, 10)])
    assert (actual[4:], sorted(matching.errors)) == (["p_5", None, None], [5, 6])


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("mwp1P000.nii", "p_0"),
        ("smwc1sub-P000_T1w.nii", "p_0"),
        ("wP000.nii", "p_0"),
        ("mwp1002_S_0295.nii", "2_s_295"),
        ("mwp1ADNI_002_S_0295_MR.nii", "2_s_295"),
        ("mwp1NYU_201.nii", "nyu_201"),
        ("sub-NYU_201_T1w.nii", "nyu_201"),
        ("20100314_T1.nii", "20100314"),
        ("sfnwmrda0000201_session_1_rest_1.1D", "201"),
        ("xP000.nii", None),
    ],
)
def test_match_participants_reads_prefixed_and_compound_ids(name, key):
    assert match_keys([name], ["p_0", "2_s_295", "nyu_201", "201", "20100314"])[0] == [key]


@pytest.mark.parametrize(
    ("pattern", "name", "expected"),
    [
        ("{participant}_{visit}", "x/002_S_0295_m48.nii.gz", ("002_S_0295", "m48")),
        ("*_{participant}_rois_*.1D", "CMU_a_0050642_rois_aal.1D", ("0050642", None)),
        ("{participant}_MR{visit}/RAW", "OAS2_0001_MR2/RAW/mpr-1.hdr", ("OAS2_0001", "2")),
    ],
)
def test_path_pattern_marks_participant_and_visit(pattern, name, expected):
    path = parse_path(name, compile_path_pattern(pattern))
    assert (path.participants[0].text, path.session and path.session.text) == expected


@pytest.mark.parametrize("pattern", ["*.nii", "{id}_*", "{participant}/{participant}"])
def test_path_pattern_requires_one_participant(pattern):
    with pytest.raises(InputError, match="`path_pattern` must contain"):
        compile_path_pattern(pattern)
