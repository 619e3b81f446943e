"""Writes the three files of graphs that gpt2.yaml names, in the published format. They share no graph."""

import itertools
import random
from pathlib import Path

LABELS = 10
SIZES = {"train": 20_000, "val": 500, "test": 500}


def line(nodes: tuple[int, ...], generator: random.Random) -> str:
    """Two arms of two edges each, as in `4,9|7,2|7,4|2,5/7,9=7,4,9`."""
    root, step, goal, other, end = nodes
    edges = generator.sample([(root, step), (step, goal), (root, other), (other, end)], 4)
    return f"{'|'.join(f'{source},{target}' for source, target in edges)}/{root},{goal}={root},{step},{goal}"


def main() -> None:
    generator = random.Random(0)
    folder = Path(__file__).parent / "path_star"
    folder.mkdir(exist_ok=True)
    graphs = generator.sample(list(itertools.permutations(range(LABELS), 5)), sum(SIZES.values()))
    lines = (line(nodes, generator) for nodes in graphs)
    for split, size in SIZES.items():
        (folder / f"{split}.txt").write_text("".join(f"{next(lines)}\n" for _ in range(size)))


if __name__ == "__main__":
    main()
