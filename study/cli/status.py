"""`study status`: shows a study's progress. It reads the ledger alone, and imports neither torch nor Ray."""

import json
from argparse import Namespace
from collections import Counter

from study.cli.progress import interval_widths, progress_line, standings_table, time_left
from study.cli.terminal import console
from study.record.folder import Folder
from study.record.standings import share_done, standings


def run(arguments: Namespace) -> int:
    snapshot = Folder.existing(arguments.study).snapshot()
    study = snapshot.study
    rows = standings(study, snapshot.trials)
    workers = snapshot.launches[-1].workers if snapshot.running and snapshot.launches else 0
    message = snapshot.launches[-1].message if snapshot.state == "failed" else ""
    if not arguments.json:
        heading = f"{study.name}: {snapshot.state}. {message}".strip()
        line = progress_line(study, rows, snapshot.trials, workers)
        console().print(f"{heading}\n", standings_table(study, rows), f"\n{line}")
        return 0
    arms = {
        row.arm: {
            "search": Counter(trial.outcome for trial in row.search),
            "confirm": Counter(trial.outcome for trial in row.confirm),
            "winner": row.winner.id if row.winner else None,
            "objective": row.best_search_trial.objective if row.best_search_trial else None,
            "mean": row.mean(study.space.confirm.metric),
        }
        for row in rows
        if row.planned
    }
    status = {
        "name": study.name,
        "state": snapshot.state,
        "message": message,
        "done": share_done(rows),
        "flops": sum(trial.flops for trial in snapshot.trials),
        "seconds_left": time_left(study, rows, snapshot.trials, workers),
        "arms": arms,
        "intervals": interval_widths(study, snapshot.trials),
    }
    print(json.dumps(status))
    return 0
