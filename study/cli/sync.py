"""`study sync`: brings an MLflow store up to date with a study's ledger."""

import json
import sys
from argparse import Namespace

from study.analysis.findings import Findings
from study.analysis.results import Results
from study.record.copies import settle
from study.record.errors import StudyFailed
from study.record.folder import Folder
from study.report.export import export
from study.report.wording import summary_of
from study.tracking.mirror import Mirror
from study.tracking.store import Store


def run(arguments: Namespace) -> int:
    folder = Folder.existing(arguments.study)
    with folder.lock(), folder.ledger() as ledger:
        store = Store.choose(folder.path.parent, arguments.tracking_uri, ledger.history().study.tracking_uri)
        for notice in settle(folder, ledger):
            print(notice, file=sys.stderr)
        ledger.put_trials(*folder.snapshot(running=False).killed)
        try:
            mirror = Mirror(folder, ledger, store)
            mirror.push(check=True)
            results = Results(folder, running=False)
            findings = Findings(results)
            export(findings)  # The tables name the store's runs, so they are written again.
            mirror.close(results.snapshot.state, summary_of(findings.all))
        except Exception as error:  # MLflow's errors share no base class
            raise StudyFailed(f"Cannot bring {store.public} up to date. {store.explain(error)}") from None
        ledger.put_study(ledger.study().model_copy(update={"tracking_uri": store.remembered}))
    if mirror.gaps:
        raise StudyFailed(f"{store.public} has all but a part of the study. {mirror.gaps}")
    synced = {"tracking_uri": store.public, "experiment_id": mirror.experiment, "trials": len(results.trials)}
    print(json.dumps(synced) if arguments.json else f"{store.public} holds all {len(results.trials)} trials.")
    return 0
