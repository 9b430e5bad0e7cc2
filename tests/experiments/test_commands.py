import contextlib
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from brainpace_experiments.flags import RunOptions, parse_command_flags, read_settings
from brainpace_experiments.main import main
from cl_ad import TrainConfig
from cl_ad.config import METHODS
from cl_ad.data.mni import compute_region_distance
from rvfl_plus.synthetic import simulate, write_cohort

FLAG_FILES = Path(__file__).parents[2] / "experiments"
HEADERS = {
    "splits": "repeat,fold,participant_id,session_id,role",
    "predictions": "method,repeat,fold,participant_id,session_id,label,predicted,p_AD,p_MCI,p_NC",
    "metrics": "method,repeat,fold,accuracy,balanced_accuracy,f1,auc,sensitivity,specificity,"
    "seconds,gradient_steps,brier,compile_seconds",
    "history": "method,repeat,fold,round,epoch,n_selected,train_loss,validation_loss,seconds",
}


def replace_cohort(arguments, table_path):
    """Return the `pet` or `fmri` arguments with another cohort table."""
    return [*arguments[:2], table_path, *arguments[3:]]


def test_help_does_not_import_jax_or_numpy():
    script = "import sys, brainpace_experiments.main as m; m.main(['cnn', '--help'])\n"
    script += "print({'jax', 'numpy'} & set(sys.modules))"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "--learning_rate" in output
    assert output.endswith("set()\n")


def test_main_writes_to_redirected_stdout(fmri):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["check", *map(str, fmri[1:5])]) == 0
    assert "48 scans of 48" in output.getvalue()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--noreport", False),
        ("--report=false", False),
        ("--report false", False),
        ("--noreport --report", True),
        ("--noreport --report True", True),
    ],
)
def test_boolean_flag_spellings(arguments, expected):
    flag_values = parse_command_flags("cnn", f"{arguments} --cohort a --data b --out c".split())
    assert read_settings(RunOptions, flag_values).report is expected


def test_flags_override_flagfile_and_recipe():
    arguments = f"--flagfile {FLAG_FILES / 'cnn_paper.flags'} --cohort a --data b --out c"
    arguments += " --epochs 3 --widths 4,8 --noepochs_per_round --cutoff -1"
    actual = read_settings(TrainConfig, parse_command_flags("cnn", arguments.split()))
    assert actual == TrainConfig.paper(epochs=3, widths=(4, 8), epochs_per_round=False, cutoff=-1)


def test_cnn_runs_all_methods_on_phantom(cli, pet, tmp_path):
    flags = "--methods", ",".join(METHODS), "--epochs", 8, "--fold", 0
    assert "SYNTHETIC" in cli(*pet, *flags, "--out", tmp_path)
    for name, header in HEADERS.items():
        assert (tmp_path / f"{name}.csv").read_text().split("\n")[0] == header
    assert tuple(pd.read_csv(tmp_path / "metrics.csv")["method"]) == METHODS
    roles = pd.read_csv(tmp_path / "splits.csv").groupby("participant_id")["role"]
    assert roles.nunique().max() == 1
    assert b"train_loss" in next(tmp_path.glob("tensorboard/spl/*/events*")).read_bytes()
    assert "SYNTHETIC DATA" in (tmp_path / "report.html").read_text()


def test_saliency_maps_locate_planted_regions(cli, tmp_path):
    scans, run_directory = tmp_path / "scans", tmp_path / "run"
    cli("phantom", "--out", scans, "--subjects", 60)
    by_class = pd.read_csv(scans / "cohort.csv").groupby("diagnosis")
    assert by_class["participant_id"].nunique().to_dict() == {"AD": 14, "MCI": 31, "NC": 15}
    assert list(by_class["MMSE"].mean().sort_values().index) == ["AD", "MCI", "NC"]
    flags = ["--classes=NC,AD", "--shape=16,20,16", "--widths=8", "--methods=simple"]
    flags += ["--folds=3", "--epochs=15", "--out", run_directory]
    cli("cnn", "--cohort", scans / "cohort.csv", "--data", scans, *flags)
    for name in ("grad_cam", "occlusion"):
        image = nib.load(run_directory / f"figures/{name}.nii")
        values = image.get_fdata()
        peak_voxels = np.argwhere(values > np.quantile(values, 0.99))
        distances = compute_region_distance(nib.affines.apply_affine(image.affine, peak_voxels))
        assert (distances < 1.3).mean() > 0.7


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--data", "missing"], "missing"),
        (["--label", "dx"], "no column 'dx'"),
        (["--folds", "1"], "--folds must be in [2, 2147483647]; got 1"),
        (["--folds", "two"], "--folds=two"),
        (["--ridge", "1,two"], "--ridge=1,two"),
        (["--fold", "3"], "--fold"),
        (["--nonsense"], "nonsense"),
        (["stray"], "stray"),
        (["--methods", "svm"], "'svm'"),
        (["--methods", ""], "--methods names no method"),
        (["--methods", "rvfl_plus"], "--privileged"),
        (["--contrast", "rvfl,svm"], "--contrast must name two"),
        (["--activation", "relu"], "sigmoid"),
        (["--label", "site", "--classes", "A,B"], "--positive"),
        (["--flagfile", "missing.flags"], "missing.flags"),
    ],
)
def test_invalid_flags_exit_with_status_2(cli, fmri, tmp_path, flags, expected_message):
    assert expected_message in cli(*fmri, "--out", tmp_path / "run", *flags, status=2)
    assert not (tmp_path / "run").exists()


def test_missing_command_or_required_flag_exits_with_status_2(cli):
    assert "predict" in cli(status=2)
    assert "needs --data, --out" in cli("cnn", "--cohort", "a", status=2)


def test_slurm_executor_requires_sbatch(cli, fmri, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "sbatch" in cli(*fmri, "--out", tmp_path, "--executor", "slurm", status=2)


def test_commands_refuse_directory_with_other_files(cli, fmri, tmp_path):
    (tmp_path / "metrics.csv").write_text("mine")
    cli(*fmri, "--out", tmp_path, status=2)
    cli("phantom", "--out", tmp_path, status=2)
    cli("report", "--run", tmp_path, status=2)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_predictions_are_independent_of_row_order_and_other_methods(cli, fmri, tmp_path):
    pd.read_csv(fmri[2]).sample(frac=1, random_state=0).to_csv(tmp_path / "t.csv", index=False)
    cli(*fmri, "--noreport", "--methods=elm,rvfl", "--out", tmp_path / "a")
    shuffled = replace_cohort(fmri, tmp_path / "t.csv")
    cli(*shuffled, "--noreport", "--methods=rvfl", "--out", tmp_path / "b")
    both, single = ((tmp_path / name / "predictions.csv").read_text() for name in "ab")
    assert both.endswith(single.split("\n", 1)[1])


def test_published_flag_files_run(cli, pet, fmri, tmp_path):
    flags = ["--fold=0", "--noreport", "--methods=task", "--epochs=2", "--out", tmp_path / "cnn"]
    cli("cnn", "--flagfile", FLAG_FILES / "cnn_paper.flags", *pet[1:], *flags)
    assert len(pd.read_csv(tmp_path / "cnn/history.csv")) == 4
    flags = ["--fold=0", "--repeats=1", "--methods=cmc,cmc_1x2", "--out", tmp_path / "rvfl"]
    cli("rvfl", "--flagfile", FLAG_FILES / "rvfl_paper.flags", *fmri[1:], *flags)
    metadata = json.loads((tmp_path / "rvfl/run.json").read_text())
    assert (metadata["recipe"], metadata["settings"]["stopping"]) == ("paper", "published")
    assert (tmp_path / "rvfl/figures/sweeps.svg").exists()


def test_permutation_test_separates_signal_from_shuffled_labels(cli, fmri, tmp_path):
    flags = [*fmri, "--recipe=paper", "--methods=rvfl", "--noreport", "--permutations=39"]
    assert " 0.025" in cli(*flags, "--out", tmp_path / "real").split("within sites")[1]
    null_scores = pd.read_csv(tmp_path / "real/permutations.csv")["balanced_accuracy"]
    assert (len(null_scores), null_scores.mean()) == (39, pytest.approx(0.5, abs=0.05))
    output = cli(*flags, "--shuffle_labels", "--out", tmp_path / "null")
    assert " 0.025" not in output.split("within sites")[1]


def test_predict_reproduces_run_with_two_atlases_and_privileged_scans(cli, fmri, tmp_path):
    second = write_cohort(tmp_path / "second", *simulate(45, 9, seed=1)).parent
    run_directory, output_path = tmp_path / "run", tmp_path / "p.csv"
    flags = ["--data", second, "--privileged", second, "--methods=rvfl_plus", "--fold=0"]
    assert "45 scans of 45" in cli(*fmri, *flags, "--noreport", "--out", run_directory)
    predict = "predict", "--run", run_directory, "--out", output_path
    cli(*predict, "--data", fmri[4], status=2)
    cli(*predict, *fmri[1:5], "--data", second)
    joined = pd.read_csv(run_directory / "predictions.csv").merge(
        pd.read_csv(output_path), on="participant_id"
    )
    np.testing.assert_allclose(joined["p_autism_x"], joined["p_autism_y"], atol=1e-5)
    moved = second.rename(tmp_path / "moved")
    fit = "fit", "--run", run_directory, *fmri[1:5], "--data", moved
    assert f"privileged scans must be in {second}" in cli(*fit, status=2)


def test_outputs_escape_html_latex_and_formulas(cli, fmri, tmp_path):
    table, markup = pd.read_csv(fmri[2]), "<b>$\\x$</b>[/b]"
    table["path"] = table["participant_id"] + "_synthetic.1D"
    table.loc[:2, "participant_id"] = ["<b>x</b>", "=1+1", "../x"]
    table["diagnosis"] = table["diagnosis"].map({"autism": "=1+1", "control": markup})
    table["site"] = table["site"].map({"A": "../x", "B": "@b", "C": "<i>c"})
    table.to_csv(tmp_path / "t.csv", index=False)
    run_directory = tmp_path / "parent/run"
    flags = [*replace_cohort(fmri, tmp_path / "t.csv"), "--positive", "=1+1", "--methods=rvfl"]
    assert markup in cli(*flags, "--out", run_directory)
    assert "Finished" not in cli(*flags, "--out", run_directory, "--noreport")
    page = (run_directory / "report.html").read_text()
    assert "&lt;b&gt;$\\x$" in page
    assert "<b>$" not in page
    assert "<b>x" not in page
    assert "<i>c" not in page
    for path in run_directory.rglob("*.csv"):
        cells = pd.read_csv(path, dtype=str, header=None).fillna("").to_numpy().ravel()
        assert not [cell for cell in cells if cell.startswith(("=", "@"))]
    latex = "".join(path.read_text() for path in run_directory.glob("tables/*.tex"))
    assert r"\$\textbackslash{}x\$" in latex
    assert [path.name for path in run_directory.parent.iterdir()] == ["run"]


def test_check_and_cnn_list_all_validation_errors(cli, pet, tmp_path):
    scans = Path(shutil.copytree(pet[4], tmp_path / "scans"))
    inputs = "--cohort", scans / "cohort.csv", "--data", scans, "--shape=24,30,24"
    assert "No problems" in cli("check", *inputs)
    paths = sorted(scans.glob("*M000*"))
    image = nib.load(paths[0])
    nib.save(nib.Nifti1Image(3 * image.get_fdata(), image.affine), paths[1])
    nib.save(nib.Nifti1Image(np.roll(nib.load(paths[2]).get_fdata(), 4, 1), image.affine), paths[2])
    paths[3].write_bytes(paths[3].read_bytes()[:5000])
    for command in (["check"], ["cnn", "--out", tmp_path / "run"]):
        output = cli(*command, *inputs, status=2)
        assert "3 problems" in output
        assert f"{paths[1].name} are the same scan" in output
        assert f"{paths[2].name} is not aligned" in output
        assert f"{paths[3].name} is truncated" in output


def test_check_reports_site_that_predicts_label(cli, fmri, tmp_path):
    table = pd.read_csv(fmri[2])
    table.assign(site=table["diagnosis"]).to_csv(tmp_path / "t.csv", index=False)
    lines = cli("check", "--cohort", tmp_path / "t.csv", "--data", fmri[4]).lower().splitlines()
    assert ["site", "1.0", "1.0"] in [line.split() for line in lines]
