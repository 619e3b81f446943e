"""`study ui`: starts MLflow's UI on a study's store, and prints the link to the study."""

import json
import signal
import time
from argparse import Namespace
from contextlib import nullcontext

from study.record.errors import StudyFailed
from study.record.folder import LEDGER, Folder
from study.record.standings import standings
from study.tracking.store import Store, find_experiment
from study.tracking.viewer import Serving, serve, writable
from study.tracking.views import TRIALS, WINNERS, view_path
from tasks.errors import BadInput


def _folder(arguments: Namespace) -> Folder:
    """The study that was named. Given a folder of studies, or nothing, it is the one that changed last."""
    home = Folder(arguments.study or arguments.out).path
    ledgers = [] if (home / LEDGER).exists() else list(home.glob(f"*/{LEDGER}"))
    if ledgers:
        return Folder(max(ledgers, key=lambda path: path.stat().st_mtime).parent)
    if arguments.study:
        return Folder.existing(arguments.study)
    raise BadInput(f"There is no study in {home}. Name a study's folder, or launch one first.")


def run(arguments: Namespace) -> int:
    folder = _folder(arguments)
    with folder.ledger() as ledger:
        study = ledger.study()
        launches = ledger.launches()
        has_winners = any(row.scored and row.share == 1 for row in standings(study, ledger.trials()))
    chosen = Store.choose(folder.path.parent, arguments.tracking_uri, study.tracking_uri)
    with writable(chosen) as store:
        try:
            experiment = find_experiment(store.client(), study, launches)
            # A launch makes its experiment once its first trial has taken a step.
            while experiment is None and folder.running() and not arguments.tracking_uri:
                time.sleep(1)
                experiment = find_experiment(store.client(), study, launches)
        except Exception as error:  # MLflow's errors share no base class
            raise StudyFailed(f"Cannot use {chosen.public}. {store.explain(error)}") from None
        if experiment is None:
            when = "Once the launch has ended, run" if folder.running() else "First run"
            raise BadInput(f"{chosen.public} does not hold {study.name} yet. {when} 'study sync {folder.path}'.")
        serving = nullcontext(Serving(store.public)) if store.served else serve(store, arguments.port)
        signal.siginterrupt(signal.SIGINT, True)  # once polars is imported, Ctrl-C would not interrupt a wait
        with serving as server:
            link = server.link(view_path(experiment, WINNERS if has_winners else TRIALS, on_charts=not has_winners))
            print(json.dumps({"url": link}) if arguments.json else f"Open {link}", flush=True)
            if server.process:
                raise StudyFailed(f"The MLflow server ended with status {server.process.wait()}.")
    return 0
