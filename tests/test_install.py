"""The package as a user gets it."""

import os
import subprocess
import sys
import venv
import zipfile

import polars as pl
import pytest
import torch
from support import ROOT, write_space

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
    assert "One graph" in report.read_text()
    assert "+git." not in report.read_text()


def test_the_newest_versions_that_the_ranges_allow_launch_a_plugin_on_a_table_and_tokenize_a_text(tmp_path):
    """Without constraints.txt. Only torch is pinned, as its usual build would bring 3 GB of CUDA."""
    venv.create(tmp_path / "venv", with_pip=True)
    python = tmp_path / "venv" / "bin" / "python"
    pinned = f"torch=={torch.__version__.partition('+')[0]}"
    subprocess.run(
        [python, "-m", "pip", "install", "--quiet", "--no-compile", pinned, f"{ROOT}[tokenizers]"], check=True
    )

    (tmp_path / "rows.csv").write_text("input,target\n" + "".join(f"{n // 10} {n % 10},{n % 3}\n" for n in range(99)))
    table = {"task": {"kind": "sequences"}, "model": {"kind": "gated", "width": 8}, "train": {"data": "rows.csv"}}
    space = write_space(tmp_path, **table, plugin=str(ROOT / "examples" / "gated_update.py"), arms=None, eval={})
    subprocess.run([python, "-m", "study.launch", "--space", space], cwd=tmp_path, check=True)
    assert set(pl.read_parquet(tmp_path / "runs" / "tiny" / "trials.parquet")["outcome"]) == {"completed"}

    text = ["--set", f"train.data={ROOT / 'docs' / 'results.md'}", "--set", "task.tokenizer=openai-community/gpt2"]
    dry_run = [python, "-m", "study.launch", "--space", "looped_lm", *text, "--dry-run"]
    subprocess.run(dry_run, cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "0"}, check=True)
