"""YAML or JSON as a tree whose values know where they were written.

The tree is built from the parser's events: no tag is ever acted on, and limits hold before anything grows.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import yaml

from tasks.errors import BadInput

MAX_BYTES = 1_000_000
MAX_NESTING = 32
MAX_VALUES = 200_000

_WHOLE = re.compile(r"[-+]?\d[\d_]{0,40}", re.ASCII)
_REAL = re.compile(r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][-+]?\d+)?", re.ASCII)
_KEYWORDS = {
    "true": True,
    "yes": True,
    "on": True,
    "false": False,
    "no": False,
    "off": False,
    "null": None,
    "~": None,
}
FILE_KEYS = ("plugin", "data", "val_data", "test_data", "file")
_TEXT_KEYS = {"name", "question", "about", "notes", "baseline", "pairs", "arm", "probes", *FILE_KEYS}
# In a list, YAML reads 0,001 as 0 and 1, and [0,5, 1,5] as four numbers.
_DECIMAL_COMMA = re.compile(r"(?<![\w.])(\d+,0\d+)|\[\s*(\d+,\d+)(?:,\s+\d+,\d+)+\s*\]")


@dataclass(frozen=True)
class Node:
    """A value of a space file, with the place where it was written."""

    value: Any
    """A scalar, a list of nodes, or a dict of them."""
    where: str
    """The file and line, or the flag, for messages."""
    text: str | None = None
    """A number as it was written, for a setting that turns out to take text."""

    @property
    def children(self) -> dict[str, "Node"]:
        return self.value if isinstance(self.value, dict) else {}

    def under(self, key: str) -> dict[str, "Node"]:
        """The children of the child at this key. Empty if there is no such child."""
        return self.children[key].children if key in self.children else {}

    def plain(self) -> Any:
        """The value as plain Python. A key set to null is left out, so that it takes its default."""
        if isinstance(self.value, dict):
            return {name: node.plain() for name, node in self.value.items() if node.value is not None}
        return [node.plain() for node in self.value] if isinstance(self.value, list) else self.value

    def find(self, path: Sequence[str | int]) -> "Node | None":
        """The node at a path of keys and list indices, if there is one."""
        if not path:
            return self
        if isinstance(self.value, list) and isinstance(path[0], int):
            return self.value[path[0]].find(path[1:]) if path[0] < len(self.value) else None
        child = self.children.get(str(path[0]))
        return child.find(path[1:]) if child else None

    def nearest(self, path: Sequence[str | int]) -> "Node":
        """The node at the path, or the deepest one on the way there."""
        return self.find(path) or self.nearest(path[:-1])

    def walk(self) -> Iterator["Node"]:
        """This node and all nodes under it."""
        yield self
        children = self.value if isinstance(self.value, list) else self.children.values()
        for child in children:
            yield from child.walk()

    def error(self, message: str) -> BadInput:
        """An error to raise, whose message starts with this node's place."""
        return BadInput(f"{self.where}: {message}")


def parse(text: str, source: str, numbered: bool = True) -> Node:
    """Parses YAML or JSON into a tree. Messages name it as `source`, with a line number if `numbered`."""
    with suppress(ValueError, RecursionError):  # JSON allows tabs where YAML does not
        json.loads(text)
        text = text.replace("\t", " ")
    text = re.sub(r"(?m)(?<![ \t])[ \t]+$", "", text)  # YAML refuses a tab even at the end of a line
    builder = _Builder(text, source, numbered)
    try:
        return builder.document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        problem = f"this is not valid YAML: {error.problem}."
        if "'\\t'" in str(error.problem):
            problem = "YAML does not allow a tab here. Indent with spaces, as in '  depth: 2'."
        elif error.context_mark and error.context_mark.line != line:
            problem += f" The part it belongs to starts on line {error.context_mark.line + 1}."
        raise BadInput(f"{builder.where(line)}: {problem}") from None
    except (yaml.YAMLError, OverflowError, UnicodeError) as error:
        line = text.count("\n", 0, getattr(error, "position", 0))
        raise BadInput(f"{builder.where(line)}: this holds a character that is not text.") from None


def _number(text: str) -> int | float | None:
    if _WHOLE.fullmatch(text):
        return int(text.replace("_", ""))
    if len(text) < 100 and _REAL.fullmatch(text):
        return float(text.replace("_", ""))
    return None


class _Anchor(NamedTuple):
    """A node that aliases may repeat, with what each repeat counts against the limits."""

    node: Node
    values: int
    height: int


class _Builder:
    """Builds the tree of a document from the YAML parser's events, within the limits on size and depth."""

    def __init__(self, text: str, source: str, numbered: bool) -> None:
        self.text = text
        self.source = source
        self.numbered = numbered
        self.anchors: dict[str, _Anchor] = {}
        self.values = 0  # so far, with aliases expanded
        self.deepest = 0  # the greatest depth within the node that is being built

    def where(self, line: int) -> str:
        return f"{self.source}, line {line + 1}" if self.numbered else self.source

    def document(self) -> Node:
        self.events: Iterator[Any] = yaml.parse(self.text, yaml.BaseLoader)
        nodes = [self.node(event, "", 0) for event in self.events if isinstance(event, yaml.NodeEvent)]
        nodes = [node for node in nodes if node.value != {}]
        if len(nodes) > 1:
            raise nodes[1].error("a second YAML document starts here. A file holds one space.")
        return nodes[0] if nodes else Node({}, self.where(0))

    def node(self, event: Any, key: str, depth: int) -> Node:
        """The node that begins with this event. `key` is the key that it stands under."""
        where = self.where(event.start_mark.line)
        if isinstance(event, yaml.AliasEvent):
            return self.alias(event, depth, where)
        values_before = self.values
        deepest_before = self.deepest
        self.deepest = depth
        self.count(1, depth, where)
        if event.tag:
            raise BadInput(f"{where}: a space file has no tags. Remove {event.tag}, or put the text in quotes.")
        if isinstance(event, yaml.ScalarEvent):
            value = self.scalar(event, key)
            node = Node(value, where, event.value if type(value) in (int, float) else None)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node(self.sequence(event, key, depth), where)
        else:
            node = Node(self.mapping(depth), where)
        if event.anchor:
            self.anchors[event.anchor] = _Anchor(node, self.values - values_before, self.deepest - depth)
        self.deepest = max(self.deepest, deepest_before)
        return node

    def alias(self, event: Any, depth: int, where: str) -> Node:
        if event.anchor not in self.anchors:
            raise BadInput(f"{where}: *{event.anchor} has no finished &{event.anchor} before it.")
        anchor = self.anchors[event.anchor]
        self.count(anchor.values, depth + anchor.height, where)
        return anchor.node

    def count(self, value_count: int, depth: int, where: str) -> None:
        """Counts values, notes the greatest depth, and refuses a document that is too large or too deep."""
        self.values += value_count
        self.deepest = max(self.deepest, depth)
        if depth > MAX_NESTING:
            raise BadInput(f"{where}: this is nested deeper than the limit of {MAX_NESTING} levels.")
        if self.values > MAX_VALUES:
            raise BadInput(f"{where}: with its aliases expanded, the file passes the limit of {MAX_VALUES:,} values.")

    def scalar(self, event: Any, key: str) -> Any:
        """A scalar as a boolean, None, a number or text. Under a key that takes text, it stays text or None."""
        text = event.value.encode("utf-16", "surrogatepass").decode("utf-16")  # JSON escapes emoji in halves
        unquoted = not event.style
        if unquoted and not text and key != "question":
            return {}  # a heading with nothing under it changes nothing
        if unquoted and text.lower() in _KEYWORDS:
            meaning = _KEYWORDS[text.lower()]
            if meaning is None or key not in _TEXT_KEYS:
                return meaning
        if key in _TEXT_KEYS:
            return text
        number = _number(text.strip())
        return text.strip() if number is None else number

    def sequence(self, start: Any, key: str, depth: int) -> list[Node]:
        items = []
        for event in self.events:
            if isinstance(event, yaml.SequenceEndEvent):
                break
            items.append(self.node(event, key, depth + 1))
        if start.flow_style and all(isinstance(item.value, int | float) for item in items):
            written = self.text[start.start_mark.index : event.end_mark.index]
            if found := _DECIMAL_COMMA.search(written):
                number = found[1] or found[2]
                raise items[0].error(
                    f"{number} is unclear. Write {number.replace(',', '.')} with a decimal point, "
                    "or put a space after the comma between two numbers."
                )
        return items

    def mapping(self, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        inherited: dict[str, Node] = {}
        for event in self.events:
            if isinstance(event, yaml.MappingEndEvent):
                break
            where = self.where(event.start_mark.line)
            name = self.key(event, where)
            node = self.node(next(self.events), name, depth + 1)
            if name == "<<":
                parents = node.value if isinstance(node.value, list) else [node]
                for parent in parents:
                    if not isinstance(parent.value, dict):
                        raise BadInput(f"{where}: << takes a mapping, as in '<<: *base'.")
                    inherited = parent.value | inherited
            elif name in own:
                raise BadInput(f"{where}: {name} is given twice; first at {own[name].where}. Keep one.")
            elif node.value == {} and re.fullmatch(r"\d+(e-?\d+)?", name) and self.follows_comma(event):
                raise BadInput(f"{where}: ',{name}' looks like part of a number. Write 0.5 and 25000, with no comma.")
            else:
                own[name] = replace(node, where=where)
        return inherited | own

    def key(self, event: Any, where: str) -> str:
        if not isinstance(event, yaml.ScalarEvent):
            raise BadInput(f"{where}: a key must be a name.")
        text = self.scalar(event, "name")
        name = text.strip() if isinstance(text, str) else ""
        if not name or (not event.style and name.lower() in _KEYWORDS):
            raise BadInput(f"{where}: YAML does not read '{event.value}' as a name. Write \"{event.value}\":")
        return name

    def follows_comma(self, event: Any) -> bool:
        return self.text[event.start_mark.index - 1] == ","
