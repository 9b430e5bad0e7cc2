from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from absl import flags

from brainpace import CohortOptions, Design, Execution, InputError, RunMetadata, define_flags
from cl_ad import TrainConfig, VolumeOptions
from rvfl_plus import ConnectivityOptions, PipelineConfig

SETTINGS_CLASSES = [
    CohortOptions,
    ConnectivityOptions,
    Design,
    Execution,
    PipelineConfig,
    TrainConfig,
    VolumeOptions,
]


@pytest.mark.parametrize(
    ("settings_class", "name", "value"),
    [
        (Design, "folds", np.int64(1)),
        (Design, "folds", 2.5),
        (Design, "folds", "5"),
        (Design, "folds", None),
        (Design, "repeats", True),
        (Design, "seed", 2**32 - 1),
        (Design, "label_noise", np.float32(2)),
        (Design, "label_noise", float("nan")),
        (Design, "shuffle_labels", "false"),
        (Design, "split", "sites"),
        (TrainConfig, "widths", [8, 0]),
        (TrainConfig, "augment", "flips"),
    ],
)
def test_invalid_value_is_refused_with_field_name(settings_class, name, value):
    with pytest.raises(InputError, match=rf"{settings_class.__name__}\.{name} must be .*; got"):
        settings_class(**{name: value})


@pytest.mark.parametrize(
    ("settings_class", "name", "value", "expected"),
    [
        (CohortOptions, "exclude", "AV45", ("AV45",)),
        (CohortOptions, "positive", 1, "1"),
        (Design, "folds", np.int64(3), 3),
        (Design, "shuffle_labels", np.True_, True),
        (TrainConfig, "widths", np.array([4, 8]), (4, 8)),
        (TrainConfig, "learning_rate", 1, 1.0),
        (VolumeOptions, "template", Path("a.nii"), "a.nii"),
    ],
)
def test_value_is_converted_to_python_type(settings_class, name, value, expected):
    assert repr(getattr(settings_class(**{name: value}), name)) == repr(expected)


@pytest.mark.parametrize("settings_class", SETTINGS_CLASSES)
def test_flags_round_trip_published_settings(settings_class):
    expected, flag_values = settings_class.paper(), flags.FlagValues()
    holder, arguments = define_flags(settings_class, flag_values), ["script"]
    for name in settings_class.PUBLISHED:
        value = getattr(expected, name)
        text = ",".join(map(str, value)) if isinstance(value, tuple) else value
        arguments.append(f"--{name}={text}")
    flag_values(arguments)
    assert holder.value == expected
    assert set(flag_values) == {setting.name for setting in fields(settings_class)}


def test_format_1_metadata_restores_former_default():
    metadata = RunMetadata(format=1, settings={"folds": 3})
    assert metadata.restore(Design) == Design(folds=3, probabilities="balanced") != Design(folds=3)
