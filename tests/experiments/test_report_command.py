import shutil
from pathlib import Path

import pandas as pd

STORED_RUN = Path(__file__).parents[1] / "support/format1/rvfl"


def test_report_compares_runs_without_modifying_them(cli, tmp_path):
    first, second = (shutil.copytree(STORED_RUN, tmp_path / name) for name in ("first", "second"))
    arguments, expected_files = ["report", "--run", first, "--run", second], set(first.rglob("*"))
    assert "--out is required" in cli(*arguments, status=2)
    assert "second/" in cli(*arguments, "--out", tmp_path / "comparison")
    leading = pd.read_csv(tmp_path / "comparison/tables/comparisons.csv").iloc[0]
    assert leading["method"].replace("second/", "first/") == leading["against"]
    assert leading["difference"] == 0
    assert set(first.rglob("*")) == expected_files
