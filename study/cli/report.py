"""`study report`: writes a study's tables and report again, or one page that compares several studies."""

import json
from argparse import Namespace

from study.analysis.findings import Findings
from study.analysis.results import Results
from study.cli.outcome import document, print_results, shell_path
from study.record.folder import Folder
from study.record.storage import user_path, write_whole
from study.report.comparison import compare
from study.report.export import export
from tasks.errors import BadInput


def run(arguments: Namespace) -> int:
    folders = {folder.path: folder for folder in map(Folder.existing, arguments.studies)}
    studies = [Results(folder) for folder in folders.values()]
    if len(studies) == 1:
        if arguments.output:
            raise BadInput("--output is for two or more studies. One study's report is report.html in its folder.")
        findings = Findings(studies[0])
        print_results(findings, export(findings), arguments.json)
        return 0
    path = user_path(arguments.output or studies[0].folder.path.parent / "comparison.html")
    if path.suffix not in (".html", ".htm"):
        raise BadInput(f"--output is {arguments.output}, but it should be a file that ends in .html.")
    try:
        write_whole(path, compare(studies))
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}. Choose another --output.") from None
    result = {"report": str(path), "studies": [document(Findings(results)) for results in studies]}
    print(json.dumps(result) if arguments.json else f"Report: {shell_path(path)}")
    return 0
