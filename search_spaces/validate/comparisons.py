"""Refuses a ladder, a search or a comparison that does not fit the space's arms."""

import re
from collections.abc import Mapping

from pydantic import ValidationError

from search_spaces.load.document import Node
from search_spaces.load.messages import reason, show
from search_spaces.spec.examples import data_of
from search_spaces.spec.ladder import Contender, arm_name, beyond_the_ladder, contenders, search_name
from search_spaces.spec.laws import unknowns
from search_spaces.spec.metrics import Metric
from search_spaces.spec.paths import flatten, within
from search_spaces.spec.schema import MAX_ARMS, Space
from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.arms import ArmConfigs
from tasks.draws import Split
from tasks.errors import suggest
from tasks.measures import Measure


def checked_contenders(space: Space, tree: Node) -> dict[str, Contender]:
    """The arms at the full budget and on the ladder. Refuses too many, too large a budget, or a clash of names."""
    ladder = tree.nearest(["ladder"])
    if len(space.arms) * (1 + len(space.ladder)) > MAX_ARMS:
        raise ladder.error(f"with its ladder, the space has more arms than the limit of {MAX_ARMS:,}.")
    found = contenders(space)
    try:
        for contender in found.values():
            _ = contender.arm
    except ValidationError as error:
        raise ladder.error(f"a share takes a budget past its limit: {reason(error)}.") from None
    shares = [*space.ladder, *(share for side in beyond_the_ladder(space) for share in side)]
    derived = [arm_name(family, share) for family in space.arms for share in shares]
    derived += [search_name(arm, search) for arm in found for search in range(1, space.most_repeats)]
    for name in derived:
        if name in space.arms:
            message = f"the ladder or a repeated search needs the name of the arm {name}. Rename that arm."
            raise tree.nearest(["arms", name]).error(message)
    return found


def check_names(arms: Mapping[str, Contender], tree: Node) -> None:
    """Refuses an arm whose name is also the id of another arm's trial, such as `a-c0` beside `a`."""
    for name, contender in arms.items():
        found = re.fullmatch(r"(.+?)(-c\d+|(-r\d+)?-s\d{3,})", name)
        if found and found[1] in arms:
            message = f"the arm {name} has the name of a trial of the arm {found[1]}. Rename it."
            raise tree.nearest(["arms", contender.family]).error(message)


def check_comparisons(space: Space, measures: Mapping[str, Measure], tree: Node) -> None:
    """Refuses settings of `confirm` that name no arm, lie outside the metric's bounds, or lack what they need."""
    confirm = space.confirm
    named = [("confirm.baseline", confirm.baseline)]
    named += [("confirm.pairs", arm) for pair in confirm.pairs for arm in pair]
    named += [("eval.probes", arm) for arm in space.eval.probes]
    for path, arm in named:
        if arm is not None and arm not in space.arms:
            message = f"{path} names {arm}, which is not an arm. {suggest(arm, space.arms)}"
            raise tree.nearest(path.split(".")).error(message)

    low, high = Metric.of(confirm.metric, measures).measure.bounds
    extent = f"{confirm.metric} lies between {low:g} and {high:g}"
    if confirm.target is not None and (confirm.target < low or confirm.target > high):
        raise tree.nearest(["confirm", "target"]).error(f"confirm.target is {confirm.target:g}, and {extent}.")
    if confirm.margin is not None and confirm.margin >= high - low:
        raise tree.nearest(["confirm", "margin"]).error(f"confirm.margin is {confirm.margin:g}, and {extent}.")
    if confirm.target is not None and not space.ladder:
        message = "confirm.target is read off a ladder of budgets. Add one, as in 'ladder: [0.25, 0.5]'."
        raise tree.nearest(["confirm", "target"]).error(message)
    untrained = [name for name, arm in space.arms.items() if not arm.budget.trains]
    for path, value in {"confirm.target": confirm.target, "eval.threshold": space.eval.threshold}.items():
        if value is not None and untrained:
            message = f"{path} compares the costs of training, and the arm {untrained[0]} does not train."
            raise tree.nearest(path.split(".")).error(message)
    if confirm.span is not None and confirm.target is None:
        message = "confirm.span is that of a multiplier, which needs confirm.target and a ladder. Or set confirm.width."
        raise tree.nearest(["confirm", "span"]).error(message)
    if confirm.width is not None and confirm.width >= 2 * (high - low):
        raise tree.nearest(["confirm", "width"]).error(f"confirm.width is {confirm.width:g}, and {extent}.")


def check_law(space: Space, by_family: Mapping[str, ArmConfigs], tree: Node) -> None:
    """Refuses a law that the space's confirm trials could never be fitted to."""
    if space.fit is None:
        return
    node = tree.nearest(["fit"])
    trained = {family: found for family, found in by_family.items() if space.arms[family].budget.trains}
    budgets = 1 + len(space.ladder) + sum(map(len, beyond_the_ladder(space)))
    cells = 0
    for family, found in trained.items():
        if space.fit == "depth" and "looped" not in found.configs[0].model.parts():
            raise node.error(f"the law depth needs a model with a part named looped, which the arm {family} lacks.")
        if space.fit != "compute" and any(config.train.refill for config in found.configs):
            raise node.error(
                f"the law {space.fit} needs the tokens that were trained on, which train.refill leaves unknown in the "
                f"arm {family}. Fit the law compute."
            )
        sizes = 1 if space.fit == "compute" else len({config.parameters for config in found.configs})
        cells += min(sizes, space.most_repeats) * budgets
    count = unknowns(space.fit, len(trained))
    if cells <= count:
        or_sizes = "" if space.fit == "compute" else ", or arms of other sizes"
        raise node.error(
            f"the law {space.fit} needs at least {count + 1} runs that differ in design, size or budget, and "
            f"this space has {cells}. Add budgets to its ladder{or_sizes}."
        )


def check_search(space: Space, by_family: Mapping[str, ArmConfigs], tree: Node) -> None:
    """Refuses a grid over a continuous range, and a `search.start` that no arm can take."""
    regions = {name: found.region for name, found in by_family.items()}
    for name, region in regions.items():
        if space.search.sampler == "grid" and not region.discrete:
            path = next(path for path, axis in region.ranges.items() if not axis.discrete)
            message = f"{path} is continuous, and search.sampler is grid. List its values as a choice, or give a step."
            raise tree.nearest(["arms", name, *path.split(".")]).error(message)

    searched = list(dict.fromkeys(path for region in regions.values() for path in region.ranges))
    for index, start in enumerate(space.search.start):
        node = tree.nearest(["search", "start", index])
        for path in flatten(start):
            if not within(path, searched):
                hint = suggest(path, searched) if searched else "No arm has a range."
                raise node.error(f"search.start gives {path}, which no arm searches. {hint}")
        if not any(region.locate(start) for region in regions.values()):
            raise node.error(f"search.start has {show(start)}, which lies outside the ranges of every arm.")


def check_same_measuring(
    space: Space, by_family: Mapping[str, ArmConfigs], measures: Mapping[str, Measure], tree: Node
) -> None:
    """Refuses a metric that would mean different things for the trials that are compared on it.

    A search compares the trials of one arm, and a verdict those of all arms.
    """
    every = [config for found in by_family.values() for config in found.configs]
    groups: list[tuple[str, str, Split, list[TrialConfig]]] = [("confirm.metric", space.confirm.metric, "test", every)]
    groups += [("objective.metric", space.objective.metric, "val", found.configs) for found in by_family.values()]
    for path, metric, split, configs in groups:
        node = tree.nearest(path.split("."))
        tasks = {config.task: config for config in configs}
        scored_files = {data.file for task in tasks if (data := data_of(task, split, space.eval))}
        if len(scored_files) > 1:
            raise node.error(
                "these trials have different training files, so they would be scored on parts of different files. "
                "Give eval.val_data and eval.test_data."
            )
        vocabularies = {config.layout.vocabulary_id for config in tasks.values()}
        if Metric.of(metric, measures).measure.per_token and len(vocabularies) > 1:
            others = [f"{split}/{name}" for name, measure in measures.items() if not measure.per_token]
            raise node.error(
                f"{path} is {metric}, a mean over tokens, and these trials have different tokens. "
                f"Set it to {' or '.join(others) or 'a measure that does not depend on them'}."
            )
