"""`study export`: prints a space for one trial, or writes a pretrained model's loop as a plain model."""

import json
from argparse import Namespace

from study.record.folder import Folder
from study.session.exporting import exported_space
from study.session.plain_model import write_plain_model


def run(arguments: Namespace) -> int:
    folder = Folder.existing(arguments.study)
    if arguments.transformers:
        plain = write_plain_model(folder, arguments.trial, arguments.transformers)
        text = f"{plain.trial} is now a plain model of {plain.layers} layers in {plain.folder}."
        print(json.dumps(plain._asdict()) if arguments.json else text)
        return 0
    exported = exported_space(folder, arguments.trial, arguments.weights)
    if arguments.json:
        print(json.dumps({"trial": exported.trial, "space": exported.settings}))
    else:
        print(exported.text, end="")
    return 0
