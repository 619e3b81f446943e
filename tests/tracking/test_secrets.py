"""A password in an address reaches neither the terminal nor a file."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import command, free_port, write_space

from study.tracking.address import harmless

SECRET = "hunter2"


@pytest.mark.parametrize(
    ("uri", "kept"),
    [
        ("postgresql://ada:two words@db:5432/x", "postgresql://db:5432/x"),
        ("postgresql://ada@corp:p@ss/w@db/x?sslmode=require", "postgresql://db/x?sslmode=require"),
        ("mysql://db/x?user=a&passwd=pw&charset=utf8", "mysql://db/x?charset=utf8"),
        ("mssql+pyodbc:///?odbc_connect=DSN%3Dx%3BPWD%3Dpw", "mssql+pyodbc:///"),
        ("postgresql://db:5432/x?password=p@ss", "postgresql://…"),
        ("postgresql://ada:pw/x", "postgresql://…"),
        ("https://token@[::1]:5000/mlflow?key=1", "https://[::1]:5000/mlflow"),
        ("sqlite:////home/a@b c/mlflow.db", "sqlite:////home/a@b c/mlflow.db"),
        ("host=db password=pw", "…"),
    ],
)
def test_only_the_harmless_parts_of_an_address_are_kept(uri, kept):
    assert harmless(uri) == kept


NOISE = st.text(" @:/?#&=;%[]a1", max_size=4)


@given(NOISE, NOISE, st.sampled_from(["ada:{}@db:5432/x", "a@b:{}@db", "db/x?passwd={}", "ada@db:1/x?a=1&secret={}"]))
def test_no_password_is_among_them(before, after, form):
    assert SECRET not in harmless("postgresql://" + form.format(before + SECRET + after))


@pytest.mark.slow
@pytest.mark.usefixtures("without_ray")
@pytest.mark.parametrize(
    "uri",
    [
        "postgresql://ada:my hunter2@127.0.0.1:{}/x",
        "postgresql+psycopg2://ada@corp:hunter2@127.0.0.1:{}/x",
        "postgresql://ada@127.0.0.1:{}/x?passwd=hunter2",
        "mssql+pyodbc:///?odbc_connect=SERVER%3D127.0.0.1,{}%3BPWD%3Dhunter2",
        "http://ada:my hunter2@127.0.0.1:{}",
        "postgres://ada:my hunter2@127.0.0.1:{}/x",
    ],
)
def test_no_command_prints_or_stores_one(uri, tmp_path, capsys):
    uri = uri.format(free_port())
    space = write_space(tmp_path, search={"trials_per_arm": 1}, confirm={"seeds": 1})
    command(capsys, "launch", "--space", space, "--out", tmp_path)
    said = ""
    for words in (
        ["launch", "--space", space, "--out", tmp_path],
        ["sync", tmp_path / "tiny"],
        ["ui", tmp_path / "tiny"],
    ):
        _, out, err = command(capsys, *words, "--tracking-uri", uri)
        assert "://" in err
        said += out + err
    kept = b"".join(path.read_bytes() for path in (tmp_path / "tiny").rglob("*") if path.is_file())
    assert SECRET not in said
    assert SECRET.encode() not in kept


@pytest.mark.parametrize(
    "words", [["--trackinguri", "http://a:hunter2@h"], ["--tracking-uri", "http://a:my", "hunter2@h"]]
)
def test_a_mistyped_flag_does_not_echo_one(words, capsys):
    with pytest.raises(SystemExit):
        command(capsys, "sync", "x", *words)
    err = capsys.readouterr().err
    assert "unrecognized" in err
    assert SECRET not in err
