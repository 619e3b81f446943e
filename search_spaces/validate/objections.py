"""Mistakes that an earlier release read as something else, or passed over. They refuse only a study that is new."""

import re
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import Any

from search_spaces.load.document import Node
from search_spaces.load.messages import schema_at, show
from search_spaces.load.reader import LoadedSpace
from search_spaces.spec import plugins
from search_spaces.spec.ladder import Contender
from search_spaces.spec.paths import flatten
from search_spaces.spec.schema import Space
from search_spaces.spec.slices import SliceOptions
from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.arms import ArmConfigs
from search_spaces.validate.training import switches_off
from tasks.errors import BadInput, suggest

Path = tuple[str | int, ...]


def objections(
    loaded: LoadedSpace, arms: Mapping[str, Contender], by_arm: Mapping[str, ArmConfigs]
) -> Iterator[BadInput]:
    space = loaded.space
    tree = loaded.tree
    yield from loaded.objections
    yield from _unknown_nulls(tree, Space, plugins.SHIPPED)
    yield from _booleans_as_numbers(tree, space.model_dump())
    for family, arm in space.arms.items():
        own = tree.under("arms")[family]
        found = by_arm[family]
        searched = Node(
            {key: node for key, node in own.children.items() if key in ("task", "model", "train")}, own.where
        )
        yield from _unknown_nulls(searched, TrialConfig, plugins.kinds(arm.plugin, loaded.files))
        yield from _booleans_in_an_arm(own, tree, found.configs[0])
        yield from _idle_in_a_choice(family, found, own)
    for name, contender in arms.items():
        yield from _less_than_a_step(name, contender, space, by_arm[name], tree.under("arms")[contender.family])
    yield from _named_like_a_trial(arms, tree)


def _leaves(node: Node, path: Path = ()) -> Iterator[tuple[Path, Node]]:
    if not isinstance(node.value, dict | list):
        yield path, node
        return
    for key, child in node.value.items() if isinstance(node.value, dict) else enumerate(node.value):
        yield from _leaves(child, (*path, key))


def _dotted(path: Path) -> str:
    return ".".join(map(str, path[2:] if path[0] == "arms" else path))


def _unknown_nulls(tree: Node, schema: Any, known: plugins.Kinds) -> Iterator[BadInput]:
    """A null takes its key out before the schema sees it."""
    for path, node in _leaves(tree):
        parent = schema_at(schema, path[:-1], tree, known) if node.value is None else None
        is_a_name = path[-2:-1] in (("arms",), ("borrow",), ("constraints",)) or path[-1] == "sweep"
        if parent and not is_a_name and isinstance(path[-1], str) and path[-1] not in parent.model_fields:
            hint = suggest(path[-1], parent.model_fields)
            yield node.error(f"{_dotted(path)} (set to null) is not a known key. {hint}")


def _booleans_as_numbers(written: Node, read: Any, prefix: Path = ()) -> Iterator[BadInput]:
    """`read` is what the schema made of it. A choice's values each stand for the whole setting."""
    for path, node in _leaves(written):
        if not isinstance(node.value, bool):
            continue
        steps = [key for before, key in pairwise(("", *path)) if "choice" not in (before, key)]
        if type(_at(read, steps)) in (int, float):
            yield node.error(f"{_dotted((*prefix, *steps))} is {show(node.value)}, but it should be a number.")


def _at(value: Any, path: Sequence[str | int]) -> Any:
    """Where one side has a list and the other a single value, the first of the list stands for it."""
    for key in path:
        if isinstance(value, Mapping):
            value = value.get(key)
        elif isinstance(value, list) and isinstance(key, int) and key < len(value):
            value = value[key]
    return value[0] if isinstance(value, list) and value else value


def _booleans_in_an_arm(arm: Node, tree: Node, config: TrialConfig) -> Iterator[BadInput]:
    yield from _booleans_as_numbers(arm, config.model_dump(include={"task", "model", "train"}))
    stages = arm.find(["stages"])
    entries = [stage.find(["task"]) for stage in stages.value or []] if stages else []
    entries.append(tree.find(["eval", "task"]))
    for split in filter(None, (tree.find(["eval", "val"]), tree.find(["eval", "test"]))):
        entries += split.value or []
    for entry in filter(None, entries):
        written = entry.plain() or {}
        settings = {name: _at(value, []) for name, value in written.items() if name in type(config.task).model_fields}
        try:
            read = config.task.changed(settings).model_dump() | SliceOptions.of(written, config.task)[0].model_dump()
        except ValueError:  # it is valid only together with eval.task
            continue
        yield from _booleans_as_numbers(entry, read)


def _idle_in_a_choice(family: str, found: ArmConfigs, arm: Node) -> Iterator[BadInput]:
    idle = found.idle_everywhere()
    for path, axis in found.region.ranges.items():
        for choice in (choice for choice in axis.choices if isinstance(choice, dict)):
            for inner, value in flatten(choice, f"{path}.").items():
                if inner in idle and not switches_off(inner, value):
                    message = f"{inner} (set to {show(value)}) has no effect in the arm {family}: {idle[inner]}."
                    yield arm.nearest(path.split(".")).error(f"{message} Remove it.")


def _less_than_a_step(
    name: str, contender: Contender, space: Space, found: ArmConfigs, arm: Node
) -> Iterator[BadInput]:
    """A step is never cut short, so such a trial would spend more than its budget, or pass over a stage."""
    node = arm.nearest(["budget"])
    if not contender.arm.budget.trains:
        return
    if steps := space.arms[contender.family].budget.steps:
        if steps * contender.share < 1:
            yield node.error(
                f"the arm {name} would get {steps * contender.share:g} steps. Raise the budget or the share."
            )
        return
    for config in sorted(found.configs, key=TrialConfig.costliest_step, reverse=True):
        step = config.costliest_step()
        for stage, (start, end) in enumerate(pairwise([Fraction(0), *config.stage_ends])):
            flops = float((end - start) * config.budget.amount)
            if flops < step:
                part = f"stage {stage} of " if config.stages else ""
                yield node.error(
                    f"{part}the arm {name} has {flops:.3g} FLOPs, and one step can take {step:.3g}. "
                    "Raise the budget, or lower the batch size or the model's size."
                )
                return


def _named_like_a_trial(arms: Mapping[str, Contender], tree: Node) -> Iterator[BadInput]:
    for name, contender in arms.items():
        found = re.fullmatch(r"(.+?)(-c\d+|(-r\d+)?-s\d{3,})", name)
        if found and found[1] in arms:
            message = f"the arm {name} has the name of a trial of the arm {found[1]}. Rename it."
            yield tree.nearest(["arms", contender.family]).error(message)
