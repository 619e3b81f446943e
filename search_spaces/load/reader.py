"""From a name or a file, a scale and some `--set` flags to a space that fits the schema."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from search_spaces.load import document, merge
from search_spaces.load.catalog import locate
from search_spaces.load.document import Node
from search_spaces.load.file_settings import FileFinder, Origin
from search_spaces.load.messages import explain, show
from search_spaces.load.text_settings import eval_with_text_restored, with_text_restored
from search_spaces.spec.paths import flatten
from search_spaces.spec.schema import Arm, Space
from tasks.errors import suggest
from tasks.reading.content import read_bytes
from tasks.reading.files import Files, Place
from tasks.reading.text import decode

_SPACE_KEYS = tuple(dict.fromkeys([*Space.model_fields, *merge.ARM_KEYS]))


@dataclass(frozen=True)
class LoadedSpace:
    space: Space
    """The space as it was written, with the top level merged into each arm."""
    tree: Node
    """The space's values with their lines, for messages."""
    top_level: Node
    """The file with its scale and the flags, before the arms are merged."""
    written: list[str]
    """The paths that the file, the scale or a flag set."""
    files: Files


def load(
    source: str | Path,
    scale: str | None,
    settings: Sequence[merge.Setting],
    origin: Origin,
    places_of: Callable[[str], Sequence[Place]] = lambda name: (),
) -> LoadedSpace:
    """Reads a space and validates it against the schema. Raises BadInput.

    `places_of` takes the space's name, and returns where the study that it continues is stored.
    """
    path = locate(source, origin.folder)
    tree = _merged_tree(path, scale, settings)
    arms = merge.expand_arms(tree)
    _refuse_overridden(tree, arms, settings)
    _refuse_replaced_flags(tree, arms, settings)
    _refuse_fraction_of_a_step(tree)
    tree = merge.without_pairs_of_removed_arms(tree, arms)

    name = tree.plain().get("name", path.stem)
    finder = FileFinder(path.parent, origin, places_of(str(name)))
    arms = {name: with_text_restored(finder.with_its_plugin(arm), finder.files) for name, arm in arms.items()}
    arms = {name: finder.with_content_names(arm, Arm, [arm]) for name, arm in arms.items()}
    top_level = {key: node for key, node in tree.children.items() if key in Space.model_fields}
    if "eval" in top_level:
        top_level["eval"] = eval_with_text_restored(top_level["eval"], arms.values(), finder.files)
    for key in top_level.keys() & {"eval", "search"}:
        top_level[key] = finder.with_content_names(top_level[key], Space.model_fields[key].annotation, [*arms.values()])
    by_arm = Node({**top_level, "arms": Node(arms, tree.where)}, tree.where)

    data = _in_long_form({"name": path.stem, **by_arm.plain()})
    try:
        space = Space.model_validate(data)
    except ValidationError as error:
        raise explain(error, Space, by_arm) from None
    written = [path for path, value in flatten(data).items() if value != {}]
    return LoadedSpace(space, by_arm, tree, written, finder.files)


def _merged_tree(path: Path, scale: str | None, settings: Sequence[merge.Setting]) -> Node:
    """The file with its scale and the flags laid over it."""
    text = decode(read_bytes(path, document.MAX_BYTES), str(path))
    tree = merge.undot(document.parse(text, str(path)))
    if not tree.children:
        raise tree.error("a space is a mapping with at least a task and a budget. 'study spaces iso_flop' prints one.")
    _refuse_unknown(tree, (*_SPACE_KEYS, "scales", "$schema"))
    for overrides in tree.under("scales").values():
        _refuse_unknown(overrides, _SPACE_KEYS)

    tree = merge.apply_scale(tree, scale)
    tree = merge.apply_settings(tree, settings)
    _refuse_unknown(tree, (*_SPACE_KEYS, "$schema"))
    for arm in tree.under("arms").values():
        _refuse_unknown(arm, merge.ARM_KEYS)
    return tree


def _in_long_form(data: dict[str, Any]) -> dict[str, Any]:
    """Expands two shorthands: `asha` as true or false, and a single note without its list."""
    if isinstance(data.get("asha"), bool):
        data["asha"] = {} if data["asha"] else None
    if isinstance(data.get("notes"), str):
        data["notes"] = [data["notes"]]
    return data


def _refuse_unknown(node: Node, valid: Sequence[str]) -> None:
    for key, child in node.children.items():
        if key not in valid:
            raise child.error(f"{key} (set to {show(child.plain())}) is not a known key. {suggest(key, valid)}")


def _places(nodes: Iterable[Node]) -> set[str]:
    """The lines and flags that the values under these nodes come from."""
    return {found.where for node in nodes for found in node.walk() if not isinstance(found.value, dict)}


def _refuse_overridden(tree: Node, arms: dict[str, Node], settings: Sequence[merge.Setting]) -> None:
    """Refuses a flag of which nothing is left in any arm."""
    written = [node for key, node in tree.children.items() if key in merge.ARM_KEYS and key != "sweep"]
    for arm in tree.under("arms").values():
        written += [node for key, node in arm.children.items() if key in ("task", "model", "train")]
    lost = _places(written) - _places(arms.values())
    first_arm = next(iter(tree.under("arms")), None)
    for setting in settings:
        flag = setting.value
        if flag.where not in lost:
            continue
        path = setting.path.split(".")
        if first_arm is None or path[0] == "arms" or tree.find(["sweep", *path]):
            raise flag.error("the sweep overrides this, so it would change nothing. Set the sweep's list instead.")
        raise flag.error(
            "every arm overrides this, so it would change nothing. "
            f"Reach into an arm, as in --set arms.{first_arm}.{setting.text}"
        )


def _refuse_replaced_flags(tree: Node, arms: dict[str, Node], settings: Sequence[merge.Setting]) -> None:
    """Refuses a flag of which nothing is left in the space, unless a later flag with the same path replaces it."""
    top_level = [node for key, node in tree.children.items() if key in Space.model_fields and key != "arms"]
    multiples = filter(None, (arm.find(["budget", "times"]) for arm in tree.under("arms").values()))
    left = _places([*top_level, *arms.values(), *multiples])
    last = {setting.path: setting.value for setting in settings}
    for node in last.values():
        gives_a_value = any(found.value not in (None, {}) and not found.children for found in node.walk())
        if gives_a_value and node.where not in left:
            raise node.error("another flag, an arm or a sweep replaces this, so it would change nothing.")


def _refuse_fraction_of_a_step(tree: Node) -> None:
    """Refuses a `budget.times` that leaves an arm less than one step, which would be rounded up."""
    steps = tree.find(["budget", "steps"])
    for name, arm in tree.under("arms").items():
        times = arm.find(["budget", "times"])
        if not steps or not times or type(steps.value) not in (int, float) or type(times.value) not in (int, float):
            continue
        count = steps.value * times.value
        if count > 0 and count < 1:
            raise times.error(f"the arm {name} would get {count:g} steps. Raise its budget.")
