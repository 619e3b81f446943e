"""Runs a planner's trials on Ray."""

from collections.abc import Callable
from contextlib import ExitStack, closing

from search_spaces.validate.space import ValidSpace
from study.cluster.connection import connect, on_a_node
from study.cluster.plugin_checks import check_plugins
from study.cluster.request import Request
from study.cluster.stop import Stop
from study.cluster.watch import Watchdog
from study.search.planner import Planner

Tick = Callable[[int, list[str]], None]
"""A callback that is called about once a second, with the number of workers and the current notices for the user."""

Executor = Callable[[Planner, Request, ValidSpace, Stop, Tick], bool]
"""A function that trains until the planner has no work left or a stop is requested, and returns whether it finished."""


def on_ray(planner: Planner, request: Request, valid: ValidSpace, stop: Stop, tick: Tick) -> bool:
    """The `Executor` that runs trials on Ray."""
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
        watchdog = Watchdog(request.patience)

        def on_tick(workers: int) -> None:
            planner.notices.update(cluster.notices)
            notices = watchdog.notices()
            if not workers:
                cpus, gpus, _ = cluster.placement
                notices.append(f"Waiting for a node with {cpus:g} CPUs and {gpus:g} GPUs.")
            tick(workers, notices)

        return run_trials(planner, cluster, stop, watchdog, on_tick)
