import pytest
from hypothesis import given
from hypothesis import strategies as st

from brainpace.data.identifiers import normalize_participant_id, normalize_visit


@given(st.integers(0, 999), st.integers(1000, 99999))
def test_participant_key_unifies_adni_and_clinica(site, number):
    adni_id, clinica_id = f"{site:03d}_S_{number}", f"sub-ADNI{site:03d}S{number}"
    assert normalize_participant_id(adni_id) == normalize_participant_id(clinica_id)


@pytest.mark.parametrize("ids", [("sub-1", "sub-10"), ("1_11", "11_1"), ("A1", "B1"), ("=", "+")])
def test_participant_key_separates_different_ids(ids):
    assert normalize_participant_id(ids[0]) != normalize_participant_id(ids[1])


def test_visit_key_unifies_synonyms_only():
    synonyms = [
        ("bl", "ses-M000", "Baseline", "ｂｌ"),
        ("m12", "ses-M012", "12 months"),
        ("1", "ses-01", "V1", "visit 1", "1.0"),
        ("follow-up", "ses-followup"),
        ("12",),
        ("sc",),
    ]
    keys = [set(map(normalize_visit, names)) for names in synonyms]
    assert [len(key) for key in keys] == [1] * 6
    assert len(set.union(*keys)) == 6
