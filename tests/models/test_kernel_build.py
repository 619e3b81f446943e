"""Building the kernel: its cache, what happens without it, and other compilers and instruction sets."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from support import ROOT, study

from models.fast.kernel import build
from search_spaces.spec.trial import TrialConfig
from study.training.backends import backend_for
from study.training.checkpoint import build_model

LOAD = "from models.fast.kernel.build import load_library; print(load_library().lanes)"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "loopstudy"


def backend_with_a_new_library(monkeypatch):
    monkeypatch.setattr("models.fast.choice.library_or_advice", build.library_or_advice.__wrapped__)
    config = TrialConfig(task={"kind": "pointer"}, model={"width": 8}, train={"optimizer": "muon"}, budget={"steps": 1})
    return backend_for(build_model(config, 0), config, "auto")


def small_sources(tmp_path, monkeypatch, lanes):
    """In place of the real ones, which take seconds to compile."""
    (tmp_path / "kernel.cpp").write_text(
        f'extern "C" {{ int lanes() {{ return {lanes}; }} bool has_bfloat16() {{ return false; }} '
        "void run() {} void optimize() {} void train() {} }"
    )
    monkeypatch.setattr(build, "_SOURCES", tmp_path)


@pytest.mark.slow
def test_workers_that_start_together_leave_one_whole_file_that_is_used_from_then_on(cache, monkeypatch):
    workers = [subprocess.Popen([sys.executable, "-c", LOAD], stdout=subprocess.PIPE) for _ in range(3)]
    assert len({int(worker.communicate()[0]) for worker in workers}) == 1
    [built] = cache.iterdir()
    before = built.stat().st_mtime_ns
    assert backend_with_a_new_library(monkeypatch).name == "kernel"
    assert built.stat().st_mtime_ns == before


def test_other_sources_and_another_cpu_get_a_file_of_their_own(cache, tmp_path, monkeypatch):
    for lanes in (4, 8):
        small_sources(tmp_path, monkeypatch, lanes)
        assert build.load_library().lanes == lanes

    # On a shared home the command is the same, and only what the compiler finds of the CPU differs.
    compiler = tmp_path / "compiler"
    compiler.write_text('#!/bin/sh\nexec c++ "$@" $FEATURE\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    for feature in ("-D__ONE_CPU__", "-D__ANOTHER__", "-D__ONE_CPU__"):
        monkeypatch.setenv("FEATURE", feature)
        build.load_library()
    assert len(list(cache.iterdir())) == 4


def test_a_damaged_file_is_built_again_and_no_cache_is_needed(cache, tmp_path, monkeypatch):
    small_sources(tmp_path, monkeypatch, 4)
    cache.mkdir(parents=True)
    damaged = cache / f"kernel-{build._digest(['c++', *build._FLAGS])}.so"
    damaged.write_bytes(b"\0" * 100)
    monkeypatch.delenv("CXX", raising=False)
    assert build.load_library().lanes == 4
    assert damaged.stat().st_size > 100

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "kernel.cpp"))  # a file, so no folder can be made in it
    assert build.load_library().lanes == 4


@pytest.mark.parametrize(
    ("file", "old", "new", "advice"),
    [
        ("operations.h", " - along_ones - ", " - ", "gives wrong results"),  # only a gradient is wrong
        ("optimizer.h", "update.muon_scale", "2 * update.muon_scale", "gives wrong results"),
        ("operations.h", "#pragma once", "not C++", "cannot build it"),
    ],
)
def test_a_build_that_gives_wrong_results_or_fails_is_not_used(cache, tmp_path, monkeypatch, file, old, new, advice):
    sources = shutil.copytree(build._SOURCES, tmp_path / "sources")
    monkeypatch.setattr(build, "_SOURCES", sources)
    monkeypatch.setattr(build, "_FLAGS", (*build._FLAGS, "-O0"))
    (sources / file).write_text((sources / file).read_text().replace(old, new))
    backend = backend_with_a_new_library(monkeypatch)
    assert backend.name == "torch"
    assert advice in backend.notice


@pytest.mark.slow
def test_with_no_compiler_a_study_runs_in_torch_and_says_so_once(tmp_path):
    programs = tmp_path / "bin"
    programs.mkdir()
    (programs / "bash").symlink_to(shutil.which("bash"))  # with which Ray starts its workers
    flags = ("--space", "path_star", "--scale", "smoke")
    process = study("launch", *flags, cwd=tmp_path, env={"PATH": str(programs), "CXX": None})
    assert (process.out + process.err).count("install g++ or clang++") == 1
    trials = pl.read_parquet(tmp_path / "runs" / "path_star-smoke" / "trials.parquet")
    assert set(trials.select("outcome", "backend", "precision").iter_rows()) == {("completed", "torch", "float32")}


def pass_the_kernels_tests(compiler, **environment):
    wanted = "kernel and not passes_its_proof"  # that one runs the same operations again, to test the proof
    tests = [sys.executable, "-m", "pytest", "-q", "-x", "-s", "tests/models/test_fast_paths.py", "-k", wanted]
    ran = subprocess.run(tests, cwd=ROOT, env={**os.environ, "CXX": compiler, **environment}, capture_output=True)
    assert ran.returncode == 0, (ran.stdout + ran.stderr).decode()[-3000:]


@pytest.mark.services
def test_the_kernels_tests_pass_under_address_sanitizer(cache):
    def runtime(name):
        return subprocess.run(["g++", f"-print-file-name={name}"], capture_output=True, text=True).stdout.strip()

    preload = f"{runtime('libasan.so')} {runtime('libstdc++.so')}"  # it must find C++'s exceptions when it starts
    pass_the_kernels_tests("g++ -fsanitize=address", LD_PRELOAD=preload, ASAN_OPTIONS="detect_leaks=0")
    [built] = cache.iterdir()
    assert b"__asan_report" in Path(built).read_bytes()


@pytest.mark.services
@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are instruction sets of x86")
@pytest.mark.parametrize(("compiler", "lanes"), [("g++ -mno-avx512f", 8), ("clang++ -mno-avx", 4)])
def test_the_kernels_tests_pass_with_narrower_vectors(cache, monkeypatch, compiler, lanes):
    if build.library_or_advice()[0].lanes <= lanes:
        pytest.skip("this CPU has no wider vectors")
    pass_the_kernels_tests(compiler)
    monkeypatch.setenv("CXX", compiler)
    assert build.load_library().lanes == lanes
