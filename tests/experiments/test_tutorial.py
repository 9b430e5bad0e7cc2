"""docs/tutorial.md, run as it is written but at a smaller size."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"
# A later flag overrides an earlier one.
SIZE_FLAGS = {
    "phantom": ["--subjects=18"],
    "check": ["--shape=12,16,12"],
    "cnn": ["--shape=12,16,12", "--widths=4", "--dense=8", "--epochs=6", "--noreport"],
}


def read_code(language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", PAGE.read_text(), re.DOTALL))


def test_tutorial_runs_from_check_to_export(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line in read_code("sh").replace("\\\n", " ").splitlines():
        program, command, *arguments = shlex.split(line)
        assert program == "brainpace"
        cli(command, *arguments, *SIZE_FLAGS.get(command, []))

    assert (pd.read_csv("ad/tuning.csv").groupby(["method", "fold"])["chosen"].sum() == 1).all()
    choices = pd.read_csv("mci/choices.csv").query("method == 'simple'")
    assert list(choices["source_fold"]) == list(choices["fold"])
    source, target = (pd.read_csv(f"{name}/splits.csv") for name in ("ad", "mci"))
    roles = source.merge(target, on=["fold", "participant_id", "session_id"])
    assert list(roles["role_x"] == "test") == list(roles["role_y"] == "test")

    models = json.loads(Path("validation_report/validation.json").read_text())["models"]
    assert models == {"simple": "the final model", "linear": "the final model"}
    assert "SYNTHETIC" in Path("validation_report/report.html").read_text().upper()
    metrics = pd.read_csv("validation_report/metrics.csv").set_index(["method", "metric"])
    assert metrics.loc[("linear", "auc"), "value"] > 0.7
    predictions = pd.read_csv("validation.csv")
    assert not predictions["in_training"].any()
    assert len(list(Path("validation_saliency").glob("*.nii.gz"))) == len(predictions)

    exec(compile(read_code("python"), str(PAGE), "exec"), scope := {})
    scans = scope["dataset"].cohort.scans
    exported = scans.assign(p=np.asarray(scope["outputs"]["probabilities"])[:, 1])
    both = predictions.query("method == 'simple'").merge(
        exported, on=["participant_id", "session_id"]
    )
    assert len(both) == len(predictions) / 2
    np.testing.assert_allclose(both["p"], both["p_MCI"], atol=2e-4)

    # The AD participants were seen only by the source of the transfer.
    flags = "--cohort=study/cohort.csv", "--data=study", "--classes=MCI=AD", "--method=simple"
    assert "no external validation" in cli("predict", "--run=mci", *flags, "--out=p.csv", status=2)
