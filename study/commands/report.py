"""`study report`."""

from argparse import Namespace

from study.analysis.export import export
from study.analysis.results import Results
from study.outcome import print_results
from study.record.folder import Folder


def run(arguments: Namespace) -> int:
    results = Results(Folder.existing(arguments.study))
    export(results)
    print_results(results, arguments.json)
    return 0
