"""`study sync`."""

import json
from argparse import Namespace

from study.analysis.export import export
from study.analysis.results import Results
from study.record.errors import StudyFailed, summarize
from study.record.folder import Folder
from study.record.mirror import Mirror
from study.record.tracking import Store


def run(arguments: Namespace) -> int:
    folder = Folder.existing(arguments.study)
    with folder.lock(), folder.ledger() as ledger:
        study = ledger.study()
        store = Store.choose(folder.path.parent, arguments.tracking_uri, study.tracking_uri)
        ledger.put_trials(*folder.snapshot(running=False).killed)
        try:
            mirror = Mirror(folder, ledger, store)
            mirror.push()
            results = Results(folder, running=False)
            export(results)  # The tables name the store's runs, so they are written again.
            mirror.close(results.snapshot.state)
        except Exception as error:  # MLflow's errors share no base class
            raise StudyFailed(f"Cannot bring {store.public} up to date: {summarize(error)}") from None
        study.tracking_uri = store.remembered
        ledger.put_study(study)
    synced = {"tracking_uri": store.public, "experiment_id": mirror.experiment, "trials": len(results.trials)}
    print(json.dumps(synced) if arguments.json else f"{store.public} holds all {len(results.trials)} trials.")
    return 0
