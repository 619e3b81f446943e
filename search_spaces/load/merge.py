"""From a file's tree to one tree per arm: the scale, `--set`, the arms and their sweeps, in that order."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from search_spaces.load.document import FILE_KEYS, Node, parse
from search_spaces.spec.paths import is_range
from search_spaces.spec.schema import MAX_ARMS, Arm
from tasks.errors import BadInput, suggest

ARM_KEYS = (*Arm.model_fields, "sweep")
ONLY_ARM = "main"

_DEFAULT_KINDS = {"model": "transformer", "loop": "fixed"}
_HOLDS_NAMES = ("arms", "scales", "scores")  # their keys are names, in which a dot is just a dot
# Keys that say the same thing as another, so that the later replaces the earlier. Each has the other's section and key.
_ALTERNATIVES = {
    "mlp_width": ("model", "mlp_ratio"),
    "mlp_ratio": ("model", "mlp_width"),
    "pairs": ("confirm", "baseline"),
    "baseline": ("confirm", "pairs"),
}


def merge(base: Node | None, over: Node, name: str = "") -> Node:
    """Lays `over` on `base`, path by path. `name` is the key that both stand under.

    A null stays in the result, so that it can later override something else.
    """
    if base is None or not isinstance(base.value, dict) or not isinstance(over.value, dict):
        return over
    if _replaces(base, over, name):
        return over
    replaced = {_ALTERNATIVES[key] for key, node in over.value.items() if key in _ALTERNATIVES and node.plain()}
    merged = {key: node for key, node in base.value.items() if (name, key) not in replaced}
    for key, node in over.value.items():
        merged[key] = merge(merged.get(key), node, _role(name, key))
    return Node(merged, base.where)


def _replaces(base: Node, over: Node, name: str) -> bool:
    """Whether `over` replaces `base` whole. A budget, a range and a mapping of another kind do not mix keys."""
    if name in _HOLDS_NAMES:
        return False
    if name == "budget" or is_range(base.value) or is_range(over.value):
        return True
    kind = base.value["kind"].plain() if "kind" in base.value else _DEFAULT_KINDS.get(name)
    if not kind or "kind" not in over.value:
        return False
    return bool(over.value["kind"].plain() != kind)


def _role(parent: str, key: str) -> str:
    """The key, or "" if it is only a name that the user chose. An arm may be called `budget` without being one."""
    return "" if parent in _HOLDS_NAMES else key


def _nested(path: Sequence[str], node: Node) -> Node:
    """The node inside mappings with the keys of this path."""
    for name in reversed(path):
        node = Node({name: node}, node.where)
    return node


def undot(node: Node, name: str = "") -> Node:
    """Turns a key such as `model.depth` into nested ones."""
    if isinstance(node.value, list):
        return Node([undot(item) for item in node.value], node.where)
    if not isinstance(node.value, dict):
        return node
    tree = Node({}, node.where)
    for key, child in node.value.items():
        path = [key] if name in _HOLDS_NAMES else key.split(".", 16)
        value = undot(child, reduce(_role, path, name))
        tree = _joined(tree, _nested(path, value), ())
    return tree


def _joined(first: Node, second: Node, path: tuple[str, ...]) -> Node:
    """Joins two mappings that were written side by side. A key that both give is refused, so order is irrelevant."""
    if not isinstance(first.value, dict) or not isinstance(second.value, dict):
        raise second.error(f"{'.'.join(path)} is given twice; first at {first.where}. Keep one.")
    joined = dict(first.value)
    for key, node in second.value.items():
        joined[key] = _joined(joined[key], node, (*path, key)) if key in joined else node
    return Node(joined, first.where)


def _override(tree: Node, over: Node) -> Node:
    """Merges a scale or a flag into the tree, and refuses the removal of an arm that is not there."""
    arms = tree.under("arms")
    for name, arm in over.under("arms").items():
        if name not in arms and arm.value is None:
            raise arm.error(f"there is no arm {name} to remove. {suggest(name, arms)}")
    return merge(tree, over)


def apply_scale(tree: Node, scale: str | None) -> Node:
    """The tree without its `scales`, and with the overrides of the chosen scale."""
    rest = dict(tree.children)
    scales = rest.pop("scales", Node({}, tree.where))
    if not isinstance(scales.value, dict | None):
        raise scales.error("scales should map each scale's name to its overrides.")
    if scale is None:
        return Node(rest, tree.where)
    if scale not in scales.children:
        hint = suggest(scale, scales.children) if scales.children else "It has none: leave --scale out."
        raise BadInput(f"The space has no scale {scale}. {hint}")
    chosen = scales.children[scale]
    if not isinstance(chosen.value, dict):
        raise chosen.error(f"the scale {scale} should be a mapping of overrides.")
    return _override(Node(rest, tree.where), chosen)


class Setting(NamedTuple):
    """One `--set`."""

    text: str
    path: str
    value: Node


def parse_setting(text: str) -> Setting:
    path, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not value or not all(path.split(".")):
        raise BadInput(f"--set {text}: write it as PATH=VALUE, for example --set train.lr=1e-3.")
    where = f"--set {text}"
    key = reduce(_role, path.split("."), "")
    is_yaml = value[0] in "'\"" or value == "null" or (key == "plugin" and value[0] == "[")
    if key in ("question", "about", "name", "baseline", *FILE_KEYS) and not is_yaml:
        return Setting(text, path, Node(value, where))
    return Setting(text, path, undot(parse(value, where, numbered=False), key))


def apply_settings(tree: Node, settings: Sequence[Setting]) -> Node:
    """The tree with each `--set` applied. A new kind replaces its mapping, but keeps what earlier flags put there."""
    for count, (_, path, node) in enumerate(settings):
        tree = _apply_setting(tree, path, node)
        if not path.endswith(".kind"):
            continue
        for _, earlier, value in settings[:count]:
            if earlier != path and earlier.startswith(path.removesuffix("kind")):
                tree = _apply_setting(tree, earlier, value)
    return tree


def _apply_setting(tree: Node, path: str, node: Node) -> Node:
    names = path.split(".")
    if names[0] == "arms" and len(names) > 2:
        arms = tree.under("arms")
        matches = [arm for arm in arms if f"{path}.".startswith(f"arms.{arm}.")]
        if not matches:
            hint = suggest(names[1], arms) if arms else "The space has no arms: start the path at the top level."
            raise node.error(f"there is no arm {names[1]}. {hint}")
        arm = max(matches, key=len)
        names = ["arms", arm, *names[2 + arm.count(".") :]]
    return _override(tree, _nested(names, node))


def expand_arms(tree: Node) -> dict[str, Node]:
    """Each arm with the top level merged in, and each sweep as its arms."""
    shared = Node({key: node for key, node in tree.children.items() if key in ARM_KEYS}, tree.where)
    listed = tree.children.get("arms", Node(None, tree.where))
    if not isinstance(listed.value, dict | None):
        raise listed.error("arms should map each arm's name to its settings, as in 'arms: {deep: {model: ...}}'.")
    arms: dict[str, Node] = {}
    for name, own in (listed.children or {"": Node({}, tree.where)}).items():
        if own.value is None:
            continue
        if not isinstance(own.value, dict):
            raise own.error(f"the arm {name} should be a mapping with keys among {', '.join(ARM_KEYS)}.")
        merged = Node(merge(shared, own).value, own.where)
        for suffix, cell in _sweep(merged):
            cell = _with_absolute_budget(cell, shared)
            full = "-".join(filter(None, [name, *suffix])) or ONLY_ARM
            if full in arms:
                raise cell.error(f"two arms would be named {full}. Rename one, or drop the repeated value.")
            if len(full) > 200 or not full.isprintable():
                raise cell.error(f"an arm's name is at most 200 printable characters, and {full[:40]!r} is not.")
            arms[full] = cell
            if len(arms) > MAX_ARMS:
                raise listed.error(f"the space has more arms than the limit of {MAX_ARMS:,}.")
    if not arms:
        raise listed.error("every arm is removed. Keep at least one.")
    return arms


def without_pairs_of_removed_arms(tree: Node, arms: dict[str, Node]) -> Node:
    """The tree without the `confirm.pairs` that name a removed arm, or an arm of a removed sweep."""
    pairs = tree.find(["confirm", "pairs"])
    removed = [name for name, arm in tree.under("arms").items() if arm.value is None]
    if pairs is None or not isinstance(pairs.value, list):
        return tree

    def is_removed(node: Node) -> bool:
        name = node.value
        return isinstance(name, str) and name not in arms and any(f"{name}-".startswith(f"{arm}-") for arm in removed)

    kept = [pair for pair in pairs.value if not any(map(is_removed, pair.walk()))]
    confirm = tree.children["confirm"]
    confirm = Node({**confirm.children, "pairs": Node(kept, pairs.where)}, confirm.where)
    return Node({**tree.children, "confirm": confirm}, tree.where)


def _with_absolute_budget(arm: Node, shared: Node) -> Node:
    """Turns `budget: {times: N}` into N times the top level's budget."""
    times = arm.find(["budget", "times"])
    if times is None or len(arm.under("budget")) != 1:
        return arm
    budget = _multiplied(shared.children.get("budget"), times)
    return Node({**arm.value, "budget": budget}, arm.where)


def _multiplied(budget: Node | None, times: Node) -> Node:
    if type(times.value) not in (int, float) or times.value <= 0 or times.value >= 1e9:
        raise times.error(f"budget.times should be a number above 0, not {times.plain()!r}.")
    if budget is None or "times" in budget.children:
        raise times.error("budget.times multiplies the top level's budget, which must give flops or steps.")
    scaled = dict(budget.children)
    for unit, node in scaled.items():
        is_a_valid_amount = type(node.value) in (int, float) and node.value > 0 and node.value <= 1e30
        if is_a_valid_amount:  # the schema refuses any other
            amount = node.value * times.value
            scaled[unit] = Node(max(1, round(amount)) if unit == "steps" else amount, node.where)
    return Node(scaled, budget.where)


def _axes(node: Node, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Node]]:
    """Each path of a sweep, with the node that lists its values. It skips a null, and refuses all but a list."""
    if isinstance(node.value, dict) and not is_range(node.value):
        for name, child in node.value.items():
            yield from _axes(child, (*path, name))
    elif path and isinstance(node.value, list) and node.value:
        yield path, node
    elif node.value is not None:
        raise node.error("a sweep gives a list of values for each path, as in 'sweep: {model.heads: [1, 2, 4]}'.")


def _sweep(arm: Node) -> Iterator[tuple[list[str], Node]]:
    """Each combination of the arm's sweep: the parts that it adds to the arm's name, and its settings."""
    rest = dict(arm.value)
    sweep = rest.pop("sweep", Node({}, arm.where))
    axes = dict(_axes(sweep, ()))
    count = math.prod(len(axis.value) for axis in axes.values())
    if count > MAX_ARMS:
        raise sweep.error(f"the sweep makes {count:,} arms, more than the limit of {MAX_ARMS:,}.")
    kinds_first = sorted(axes, key=lambda path: (len(path), path[-1] != "kind"))  # a kind replaces its mapping
    for indices in itertools.product(*(range(len(axis.value)) for axis in axes.values())):
        chosen = {}
        suffix = []
        for path, index in zip(axes, indices, strict=True):
            node = axes[path].value[index]
            chosen[path] = node
            label = index if isinstance(node.value, dict | list) else str(node.value).lower()
            suffix.append(f"{path[-1]}_{label}")
        cell = Node(rest, arm.where)
        for path in kinds_first:
            cell = merge(cell, _nested(path, chosen[path]))
        yield suffix, cell
