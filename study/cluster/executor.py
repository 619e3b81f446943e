"""Runs a planner's trials on Ray."""

from collections.abc import Callable
from contextlib import ExitStack, closing

from search_spaces.validate.space import ValidSpace
from study.cluster.connection import connect, on_a_node
from study.cluster.plugin_checks import check_plugins
from study.cluster.request import Request
from study.cluster.stop import Stop
from study.cluster.watch import Watch
from study.search.planner import Planner

Tick = Callable[[int, list[str]], None]
"""Is called about once a second, with the number of workers and with what the user should know just now."""

Executor = Callable[[Planner, Request, ValidSpace, Stop, Tick], bool]
"""Trains until the planner has nothing left or it is told to stop, and says whether it finished."""


def on_ray(planner: Planner, request: Request, valid: ValidSpace, stop: Stop, tick: Tick) -> bool:
    with connect(request), stop.listening(), ExitStack() as stack:
        from study.cluster.placement import Cluster  # Ray reads its environment on import, so not before now
        from study.cluster.tune import run_trials

        storage = planner.places[-1]
        cluster = stack.enter_context(
            closing(Cluster(request, valid, storage, planner.stored_files(), planner.trials_left()))
        )
        cluster.await_checks(stop)
        for arm in check_plugins(planner, valid, on_a_node):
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
