"""`study spaces`."""

import json
from argparse import Namespace

from search_spaces.errors import BadInput, suggest
from search_spaces.load import document
from search_spaces.load.catalog import shipped
from study.cli.progress import console, table


def run(arguments: Namespace) -> int:
    spaces = shipped()
    if arguments.schema or arguments.name == "schema":
        from search_spaces.load.json_schema import json_schema

        print(json.dumps(json_schema(), indent=2))
    elif arguments.name:
        if arguments.name not in spaces:
            raise BadInput(f"There is no shipped space {arguments.name}. {suggest(arguments.name, spaces)}")
        text = spaces[arguments.name].read_text(encoding="utf-8")
        print(json.dumps(document.parse(text, arguments.name).plain()) if arguments.json else text.rstrip())
    else:
        listed = {}
        for name, path in spaces.items():
            space = document.parse(path.read_text(encoding="utf-8"), name).plain()
            listed[name] = {"question": space["question"], "scales": list(space["scales"])}
        rows = table("space", "scales", "question")
        for name, about in listed.items():
            rows.add_row(name, ", ".join(about["scales"]), about["question"])
        if arguments.json:
            print(json.dumps(listed))
        else:
            console().print(rows)
    return 0
