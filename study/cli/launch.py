"""`study launch`: starts a study or continues it, or with `--dry-run` shows what it would train."""

import sys
from argparse import Namespace

from study.cluster.request import Request
from study.session.options import Options


def _options(arguments: Namespace) -> Options:
    trials = [f"search.trials_per_arm={arguments.trials}"] if arguments.trials else []
    return Options(
        space=arguments.space,
        scale=arguments.scale,
        settings=(*arguments.set, *trials),
        out=arguments.out,
        name=arguments.name,
        request=Request.of(
            arguments.address,
            arguments.cpus_per_trial,
            arguments.gpus_per_trial,
            arguments.max_concurrent,
            arguments.wait_for_nodes,
            arguments.patience,
        ),
        storage=arguments.storage,
        tracking_uri=arguments.tracking_uri,
        time_limit=arguments.time_limit,
        redo=tuple(arguments.redo),
    )


def run(arguments: Namespace) -> int:
    options = _options(arguments)
    if arguments.dry_run or arguments.estimate:
        from study.cli.preview import print_preview

        print_preview(options, arguments.json, arguments.estimate)
        return 0

    from study.analysis.findings import Findings
    from study.analysis.results import Results
    from study.cli import outcome
    from study.cli.progress import Progress
    from study.cluster import executor
    from study.session import runner

    ending = runner.launch(options, Progress(), executor.on_ray)
    outcome.print_results(
        Findings(Results(ending.folder, running=False)), ending.folder.path / "report.html", arguments.json
    )
    for warning in ending.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if ending.launch.state == "failed":
        print(
            f"error: {ending.launch.message}\nWhat is done is kept: the same command continues.",
            file=sys.stderr,
        )
        return 1
    if ending.launch.state == "interrupted":
        why = "Interrupted" if ending.signal else "The time limit is reached"
        print(f"{why}. The same command continues the study.", file=sys.stderr)
    return 128 + ending.signal if ending.signal else 0
