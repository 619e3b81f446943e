"""The command line. It imports a command only once it is chosen, so that `--help` is instant."""

import argparse
import importlib
import io
import math
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence

from search_spaces.errors import BadInput
from study import __version__
from study.record.errors import StudyFailed, redact, summarize

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def _duration(text: str) -> float:
    part = r"(\d+(?:\.\d+)?)\s*([smhd])(?:ec(?:ond)?s?|in(?:ute)?s?|(?:ou)?rs?|ays?)?\s*"
    seconds = sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(part, text.lower()))
    if not seconds or not re.fullmatch(f"(?:{part})+", text.lower()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration. Write it like 90s, 30m, 2h or 1h30m")
    return seconds


def _number(kind: type, least: float, most: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most or value == math.inf or (value > 1 and value % 1):
            what = "a whole number" if kind is int else "a fraction or a whole number"
            raise argparse.ArgumentTypeError(
                f"{text!r} is not {what} from {least:g}" + f" to {most:g}" * (most < math.inf)
            )
        return value

    return parse


def _launch_flags(parser: argparse.ArgumentParser) -> None:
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
        "--storage",
        metavar="DIR|s3://...",
        help="where all nodes write checkpoints, and the ledger is copied",
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="study", description="Compare transformer designs at equal compute.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, *positional: str, tracking: bool = False) -> argparse.ArgumentParser:
        found = commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.", allow_abbrev=False)
        meanings = {
            "study": "a study's folder",
            "trial": "a trial's id, or an arm for its first confirm trial",
        }
        for argument in positional:
            found.add_argument(argument, metavar=argument.upper(), help=meanings[argument])
        found.add_argument("--json", action="store_true", help="print one JSON document")
        if tracking:
            found.add_argument("--tracking-uri", metavar="URI", help="the MLflow store (default: MLFLOW_TRACKING_URI)")
        return found

    _launch_flags(command("launch", "start a study, or continue it", tracking=True))
    add = command("spaces", "list the shipped spaces, or print one to start from").add_argument
    add("name", nargs="?", metavar="NAME", help="the space to print")
    add("--schema", action="store_true", help="print the JSON Schema of a space file, for editors")
    command("status", "show a study's progress and standings", "study")
    add = command("report", "write a study's tables and report again, or set several side by side").add_argument
    add("studies", nargs="+", metavar="STUDY", help="a study's folder")
    add("--output", metavar="FILE", help="the page for several studies (default: comparison.html beside the first)")
    add = command("check", "test that tasks and models keep their contract").add_argument
    add("source", metavar="FILE.py|SPACE", help="a plug-in, or a space for the tasks and models of its arms")
    add("--scale", metavar="NAME", help="the space's scale")
    add = command("ui", "start the MLflow UI and print its link", tracking=True).add_argument
    add("study", nargs="?", metavar="STUDY", help="a study's folder (default: the latest in --out)")
    add("--out", default="runs", metavar="DIR", help="the folder of the studies (default: runs)")
    add("--port", type=_number(int, 0, 65535), help="the port on 127.0.0.1 (default: 5000, or a free one)")
    command("sync", "bring an MLflow store up to date with a study", "study", tracking=True)
    command("replay", "train one trial again in this process, and compare", "study", "trial")
    add = command("evaluate", "score a checkpoint on other settings, or on a file", "study", "trial").add_argument
    add(
        "--set",
        action="append",
        default=[],
        metavar="PATH=VALUE",
        help="such as task.hops=40 or unrolls=[4,8]",
    )
    add("--data", metavar="FILE", help="a file of examples in the task's format, in place of the test split")
    add("--step", type=_number(int, 1), metavar="N", help="the checkpoint's step (default: the last)")
    return parser


def _terminate(number: int, _: object) -> None:
    raise SystemExit(128 + number)


def main(arguments: Sequence[str] | None = None) -> int:
    parsed = _parser().parse_args(arguments)
    signal.signal(signal.SIGTERM, _terminate)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may have letters that the terminal lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = int(importlib.import_module(f"study.cli.{parsed.command}").run(parsed))
        sys.stdout.flush()
        return status
    except (BadInput, StudyFailed) as error:
        print(f"error: {redact(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, BadInput) else 1
    except BrokenPipeError:  # the reader, such as `head`, has what it wanted
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        print(f"error: {summarize(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
