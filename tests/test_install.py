"""The package as a user gets it."""

import os
import subprocess
import sys
import zipfile

import polars as pl
import pytest
from support import ROOT

from study.record.provenance import PACKAGES

pytestmark = pytest.mark.services


def test_the_wheel_holds_every_file_and_runs_from_an_empty_folder(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    [wheel], site = tmp_path.glob("*.whl"), tmp_path / "site"
    sources = {
        str(path.relative_to(ROOT)) for package in PACKAGES for path in package.rglob("*.*") if path.suffix != ".pyc"
    }
    assert sources == {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    subprocess.run([*pip, "install", "--no-deps", "--target", site, wheel], check=True)
    (empty := tmp_path / "empty").mkdir()
    options = {
        "cwd": empty,
        "env": {**os.environ, "PYTHONPATH": str(site), "XDG_CACHE_HOME": str(tmp_path / "cache")},
        "check": True,
    }
    subprocess.run([sys.executable, "-m", "study.launch", "--space", "path_star", "--scale", "smoke"], **options)
    assert set(pl.read_parquet(empty / "runs" / "path_star-smoke" / "trials.parquet")["backend"]) == {"kernel"}
    assert len(list((tmp_path / "cache" / "loopstudy").iterdir())) == 1
    (report := empty / "runs" / "path_star-smoke" / "report.html").unlink()
    subprocess.run([site / "bin" / "study", "report", report.parent], **options)
    assert "One graph" in report.read_text() and "+git." not in report.read_text()  # so it was not the checkout
