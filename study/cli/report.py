"""`study report`."""

import json
from argparse import Namespace
from pathlib import Path

from search_spaces.errors import BadInput
from study.analysis.comparison import compare
from study.analysis.export import export
from study.analysis.results import Results
from study.cli.outcome import document, print_results, shell_path
from study.record.folder import Folder
from study.record.storage import write_whole


def run(arguments: Namespace) -> int:
    folders = {folder.path: folder for folder in map(Folder.existing, arguments.studies)}
    studies = [Results(folder) for folder in folders.values()]
    if len(studies) == 1:
        if arguments.output:
            raise BadInput("--output is for two or more studies. One study's report is report.html in its folder.")
        export(studies[0])
        print_results(studies[0], arguments.json)
        return 0
    path = Path(arguments.output or studies[0].folder.path.parent / "comparison.html").expanduser().resolve()
    if path.suffix not in (".html", ".htm"):
        raise BadInput(f"--output is {arguments.output}, but it should be a file that ends in .html.")
    write_whole(path, compare(studies))
    result = {"report": str(path), "studies": [document(results) for results in studies]}
    print(json.dumps(result) if arguments.json else f"Report: {shell_path(path)}")
    return 0
