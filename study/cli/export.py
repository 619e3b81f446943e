"""`study export`."""

import json
from argparse import Namespace

from study.record.folder import Folder
from study.session.exporting import exported_space


def run(arguments: Namespace) -> int:
    exported = exported_space(Folder.existing(arguments.study), arguments.trial, arguments.weights)
    if arguments.json:
        print(json.dumps({"trial": exported.trial, "space": exported.settings}))
    else:
        print(exported.text, end="")
    return 0
