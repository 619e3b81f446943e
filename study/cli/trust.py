"""`study trust`: allows the plug-ins of a study that someone else launched to run."""

import json
from argparse import Namespace

from search_spaces.spec.plugins import trust_all
from study.record.folder import Folder


def run(arguments: Namespace) -> int:
    snapshot = Folder.existing(arguments.study).snapshot()
    plugins = trust_all(snapshot.study.versions, snapshot.files)
    lines = [f"{plugin} may run from now on." for plugin in plugins] or ["The study has no plug-in."]
    print(json.dumps({"trusted": plugins}) if arguments.json else "\n".join(lines))
    return 0
