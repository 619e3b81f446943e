"""Runs a planner's trials on Ray."""

from collections.abc import Callable
from contextlib import ExitStack, closing

from search_spaces.spec import plugins
from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.space import ValidSpace
from study.cluster.connection import check_contract, connect
from study.cluster.request import Request
from study.cluster.stop import Stop
from study.cluster.watch import Watch
from study.search.planner import Planner
from tasks.reading.files import Files

Tick = Callable[[int, list[str]], None]
"""Is called about once a second, with the number of workers and with what the user should know just now."""

Executor = Callable[[Planner, Request, ValidSpace, Stop, Tick], bool]
"""Trains until the planner has nothing left or it is told to stop, and says whether it finished."""


def on_ray(planner: Planner, request: Request, valid: ValidSpace, stop: Stop, tick: Tick) -> bool:
    with connect(request), stop.listening(), ExitStack() as stack:
        from study.cluster.placement import Cluster  # Ray reads its environment on import, so not before now
        from study.cluster.tune import run_trials

        storage = planner.places[-1]
        stored = Files(storage, trusted=planner.plugins)  # for nodes: the launch's own hold what cannot travel
        cluster = stack.enter_context(closing(Cluster(request, valid, storage, stored, planner.trials_left())))
        cluster.await_checks(stop)
        for arm in check_contract(_untried_plugins(planner, valid), stored):
            if cluster.placement.gpus:
                planner.notices.add(f"The task of {arm} may fail on a GPU, or be slow there. 'study check' says why.")
        watch = Watch(request.patience)

        def on_tick(workers: int) -> None:
            planner.notices.update(cluster.notices)
            notices = watch.notices()
            if not workers:
                cpus, gpus, _ = cluster.placement
                notices.append(f"Waiting for a node with {cpus:g} CPUs and {gpus:g} GPUs.")
            tick(workers, notices)

        return run_trials(planner, cluster, stop, watch, on_tick)


def _untried_plugins(planner: Planner, valid: ValidSpace) -> dict[str, TrialConfig]:
    """A configuration of each arm that has a user's task or model, and has not begun."""
    study = planner.study
    begun = {study.family(trial.arm) for trial in planner.trials.values() if not trial.superseded}
    families = [name for name, arm in study.space.arms.items() if name not in begun and plugins.uses_a_plugin(arm)]
    return {family: valid.configs_by_arm[family].configs[0] for family in families}
