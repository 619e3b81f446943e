"""The commands and their flags. Nothing here imports a command, so that `--help` is instant."""

import argparse
import math
import re
from collections.abc import Callable
from typing import Any, NoReturn, get_args

from search_spaces.spec.laws import LawName
from study import __version__
from study.cluster.watch import PATIENCE_SECONDS

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_POSITIONAL_HELP = {
    "study": "a study's folder",
    "trial": "a trial's id, or an arm for its winner",
}


class _Parser(argparse.ArgumentParser):
    """An argument parser that refuses empty values, and whose errors never quote a password."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("type", None, _nonempty_text)  # the type of every argument that names none

    def error(self, message: str) -> NoReturn:
        """Cuts any address from the message, as argparse quotes what it did not understand, passwords too."""
        super().error(re.sub(r"\S*(://|@).*", "…", message))


def _nonempty_text(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("it is empty")
    return text


def _duration(text: str) -> float:
    """The seconds in a duration such as `90s`, `2 hours` or `1h30m`."""
    part = r"(\d+(?:\.\d+)?)\s*([smhd])(?:ec(?:ond)?s?|in(?:ute)?s?|(?:ou)?rs?|ays?)?\s*"
    seconds = sum(float(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in re.findall(part, text.lower()))
    if not seconds or not re.fullmatch(f"(?:{part})+", text.lower()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration. Write it like 90s, 30m, 2h or 1h30m")
    return seconds


def _number(kind: type, least: float, most: float = math.inf) -> Callable[[str], float]:
    """An argument type for an int or a float from `least` to `most`. A value above 1 must be a whole number."""

    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        in_range = least <= value <= most and value != math.inf
        fraction_above_one = value > 1 and value % 1 != 0
        if not in_range or fraction_above_one:
            what = "a whole number" if kind is int else "a fraction or a whole number"
            limits = f"from {least:g} to {most:g}" if most < math.inf else f"from {least:g}"
            raise argparse.ArgumentTypeError(f"{text!r} is not {what} {limits}")
        return value

    return parse


def _add_launch_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--space",
        required=True,
        metavar="NAME|FILE",
        help="a shipped space ('study spaces' lists them) or a file",
    )
    add("--scale", metavar="NAME", help="a set of overrides in the space, such as smoke or paper")
    add("--set", action="append", default=[], metavar="PATH=VALUE", help="override a setting; repeatable")
    add(
        "--trials",
        type=_number(int, 1),
        metavar="N",
        help="search trials per arm; more extend a finished study",
    )
    add("--redo", action="append", default=[], metavar="ARM", help="train an arm again if it has changed; repeatable")
    add(
        "--out",
        default="runs",
        metavar="DIR",
        help="the folder for studies and the MLflow store (default: runs)",
    )
    add("--name", help="the study's name (default: the space's, then -SCALE)")
    add(
        "--dry-run",
        action="store_true",
        help="print each arm's settings, parameters, steps and FLOPs, and stop",
    )
    add("--estimate", action="store_true", help="a dry run that also times some steps, and predicts the duration")
    add("--time-limit", type=_duration, metavar="2h", help="stop after this long; the same command continues")


def _add_resource_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("resources").add_argument
    add("--max-concurrent", type=_number(int, 1), metavar="N", help="trials at once (default: as many as fit)")
    add("--cpus-per-trial", type=_number(float, 0.001), metavar="N", help="also its threads (default: 1)")
    add(
        "--gpus-per-trial",
        type=_number(float, 0),
        metavar="N",
        help="fractions too (default: by the size of the trials, if there are GPUs)",
    )
    add(
        "--address",
        metavar="HOST:PORT",
        help="a Ray cluster (default: RAY_ADDRESS, else a private local Ray)",
    )
    add("--wait-for-nodes", action="store_true", help="wait for an autoscaler if no node can hold a trial yet")
    add(
        "--patience",
        type=_duration,
        default=PATIENCE_SECONDS,
        metavar="5m",
        help="how long to wait for storage that fails, or a worker that is silent",
    )
    add(
        "--storage",
        metavar="DIR|s3://...",
        help="where all nodes write checkpoints, and the ledger is copied",
    )


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="study", description="Compare transformer designs at equal compute.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, *positional: str, tracking: bool = False) -> argparse.ArgumentParser:
        """Adds a command with `--json`, and with `--tracking-uri` if `tracking` is set. `text` is its help."""
        sentence = f"{text[0].upper()}{text[1:]}."
        subparser = commands.add_parser(name, help=text, description=sentence, allow_abbrev=False)
        for argument in positional:
            subparser.add_argument(argument, metavar=argument.upper(), help=_POSITIONAL_HELP[argument])
        subparser.add_argument("--json", action="store_true", help="print one JSON document")
        if tracking:
            subparser.add_argument(
                "--tracking-uri", metavar="URI", help="the MLflow store (default: MLFLOW_TRACKING_URI)"
            )
        return subparser

    launch = command("launch", "start a study, or continue it", tracking=True)
    _add_launch_flags(launch)
    _add_resource_flags(launch)

    spaces = command("spaces", "list the shipped spaces, or print one to start from")
    spaces.add_argument("name", nargs="?", metavar="NAME", help="the space to print")
    spaces.add_argument("--schema", action="store_true", help="print the JSON Schema of a space file, for editors")

    command("status", "show a study's progress and standings", "study")

    report = command("report", "write a study's tables and report again, or set several side by side")
    report.add_argument("studies", nargs="+", metavar="STUDY", help="a study's folder")
    report.add_argument(
        "--output", metavar="FILE", help="the page for several studies (default: comparison.html beside the first)"
    )

    fit = command("fit", "fit a scaling law to a study, or to any table of runs")
    fit.add_argument("source", metavar="STUDY|TABLE", help="a study's folder, or a table such as a CSV file")
    fit.add_argument("--law", choices=get_args(LawName), help="the law (default: a study's own fit)")
    fit.add_argument(
        "--column",
        action="append",
        default=[],
        metavar="NAME=COLUMN",
        help="the table's own name for a column; repeatable",
    )
    fit.add_argument("--baseline", metavar="FAMILY", help="the family that the law compute compares the others with")
    fit.add_argument("--figure", metavar="FILE", help="also draw the fit, as PDF, PNG or SVG")

    check = command("check", "test that tasks and models keep their contract")
    check.add_argument(
        "source", metavar="FILE.py|SPACE", help="a plug-in, or a space for the tasks and models of its arms"
    )
    check.add_argument("--scale", metavar="NAME", help="the space's scale")

    ui = command("ui", "start the MLflow UI and print its link", tracking=True)
    ui.add_argument("study", nargs="?", metavar="STUDY", help="a study's folder (default: the latest in --out)")
    ui.add_argument("--out", default="runs", metavar="DIR", help="the folder of the studies (default: runs)")
    ui.add_argument("--port", type=_number(int, 0, 65535), help="the port on 127.0.0.1 (default: 5000, or a free one)")

    command("sync", "bring an MLflow store up to date with a study", "study", tracking=True)
    command("trust", "allow the plug-in of a study that you did not launch to run", "study")
    command("replay", "train one trial again in this process, and compare", "study", "trial")

    export = command("export", "print a space that trains just one trial's configuration", "study", "trial")
    form = export.add_mutually_exclusive_group()
    form.add_argument("--weights", action="store_true", help="start from the trial's last checkpoint")
    form.add_argument(
        "--transformers",
        metavar="DIR",
        help="instead, write a pretrained model's loop as a plain model into this folder",
    )

    evaluate = command("evaluate", "score a checkpoint on other settings, or on a file", "study", "trial")
    evaluate.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="PATH=VALUE",
        help="such as task.hops=40 or unrolls=[4,8]",
    )
    evaluate.add_argument(
        "--data", metavar="FILE", help="a file of examples in the task's format, in place of the test split"
    )
    evaluate.add_argument("--step", type=_number(int, 1), metavar="N", help="the checkpoint's step (default: the last)")
    return parser
