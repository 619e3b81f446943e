"""`study spaces`: lists the shipped spaces, or prints one of them or the JSON Schema of a space."""

import json
from argparse import Namespace

from search_spaces.load import document
from search_spaces.load.catalog import shipped
from study.cli.terminal import console, table
from tasks.errors import BadInput, suggest


def _print_space(name: str, as_json: bool) -> None:
    spaces = shipped()
    if name not in spaces:
        raise BadInput(f"There is no shipped space {name}. {suggest(name, spaces)}")
    text = spaces[name].read_text(encoding="utf-8")
    if as_json:
        print(json.dumps(document.parse(text, name).plain()))
    else:
        print(text.rstrip())


def _print_catalog(as_json: bool) -> None:
    catalog = {}
    for name, path in shipped().items():
        space = document.parse(path.read_text(encoding="utf-8"), name).plain()
        catalog[name] = {"question": space["question"], "scales": list(space["scales"])}
    if as_json:
        print(json.dumps(catalog))
        return
    rows = table("space", "scales", "question")
    for name, about in catalog.items():
        rows.add_row(name, ", ".join(about["scales"]), about["question"])
    console().print(rows)


def run(arguments: Namespace) -> int:
    if arguments.schema or arguments.name == "schema":
        from search_spaces.load.json_schema import json_schema

        print(json.dumps(json_schema(), indent=2))
    elif arguments.name:
        _print_space(arguments.name, arguments.json)
    else:
        _print_catalog(arguments.json)
    return 0
