"""Linear regression in context: predict each y from its x, and from the pairs before it.

    input     x1   y1   x2   y2   x3   y3
    target    y1        y2        y3

Each example has its own weights w, and y = w · x plus noise. After Garg et al., arXiv 2208.01066, and Yang et al.,
arXiv 2311.12424. It uses only what `study.plugin` offers, so it also shows a task with real inputs and its own loss.
"""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from tasks.answers import Answers
from tasks.base import Task
from tasks.batch import IGNORE, Batch, Layout
from tasks.draws import Draws
from tasks.measures import Measure

ERROR = "error"
_NEIGHBORS = 3


class Pairs(NamedTuple):
    x: Tensor  # [examples, points, dimensions]
    y: Tensor  # [examples, points]


def error_at(point: int) -> str:
    """The name of the error at one point, which counts from 1."""
    return f"point_{point}/{ERROR}"


class Regression(Task):
    kind: Literal["regression"] = "regression"
    dimensions: int = Field(4, ge=1, le=1024, description="The size of each x.")
    points: int = Field(12, ge=2, le=2048, description="How many pairs of x and y an example has.")
    noise: float = Field(0, ge=0, le=1e6, description="The standard deviation of the noise on each y.")

    def layout(self) -> Layout:
        return Layout(
            vocabulary=2,  # a position's token says whether it holds an x or a y
            length=2 * self.points,
            classes=1,
            answers=self.points,
            stride=2,
            causal=True,
            channels=self.dimensions,
            fixed=(("dimensions", self.dimensions),),
        )

    def draw(self, draws: Draws, levels: range) -> Pairs:
        weights = draws.normal(self.dimensions)
        x = draws.normal(self.points * self.dimensions).view(-1, self.points, self.dimensions)
        y = (x.double() * weights[:, None]).sum(2) + self.noise * draws.normal(self.points)
        return Pairs(x, y.float())

    def encode(self, problems: Pairs, layout: Layout, levels: range) -> Batch:
        x, y = problems
        y_as_a_position = F.pad(y[:, :, None], (0, self.dimensions - 1))
        values = torch.stack([x, y_as_a_position], dim=2).flatten(1, 2)  # [examples, 2 × points, dimensions]
        tokens = torch.arange(values.shape[1], device=x.device).remainder(2).repeat(len(x), 1)
        return Batch(tokens, y, values=values)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (self.decide(outputs) - targets).square()

    def decide(self, outputs: Tensor) -> Tensor:
        return outputs[..., 0]

    def solve(self, problem: Any) -> list[Any]:
        """Fits least squares to the earlier pairs.

        That is exact only without noise, and with at least as many pairs as weights. All other targets are IGNORE.
        """
        found: list[Any] = [IGNORE] * len(problem.y)
        if self.noise:
            return found
        for point in range(self.dimensions, len(found)):
            weights = np.linalg.lstsq(problem.x[:point], problem.y[:point], rcond=None)[0]
            found[point] = float(weights @ problem.x[point])
        return found

    def shortcuts(self, problems: Pairs, levels: range, trained: Layout) -> dict[str, Answers]:
        x, y = problems
        is_earlier = torch.ones(self.points, self.points, dtype=torch.bool, device=x.device).tril(-1)
        earlier = is_earlier.sum(1)  # [points]

        distances = torch.cdist(x, x).masked_fill(~is_earlier, math.inf)  # [examples, points, points]
        ranks = distances.argsort(2).argsort(2)  # 0 for the nearest
        is_near = is_earlier & (ranks < _NEIGHBORS)
        nearest = (is_near * y[:, None]).sum(2) / earlier.clamp(1, _NEIGHBORS)

        # One gradient step from zero gives weights along the sum of y × x. The two shortcuts differ in the step size.
        along_the_gradient = ((x @ x.mT) * is_earlier * y[:, None]).sum(2)  # [examples, points]
        best_divisor = earlier + self.dimensions + 1 + self.noise**2
        return {
            "zero": Answers(torch.zeros_like(y)),
            "nearest_3": Answers(nearest),
            "one_gradient_step": Answers(along_the_gradient / earlier.clamp(min=1)),
            "one_tuned_gradient_step": Answers(along_the_gradient / best_divisor),
        }

    def score(self, problems: Pairs, targets: Tensor, answers: Answers, levels: range) -> dict[str, Tensor]:
        """Squared errors, divided by the dimensions so that always answering zero has an expected error of 1."""
        errors = (answers.tokens - targets).square() / self.dimensions
        return {ERROR: errors[:, -1]} | {error_at(point): own for point, own in enumerate(errors.T, start=1)}

    def measures(self) -> dict[str, Measure]:
        return {ERROR: Measure("lower", (0, math.inf), has_shortcuts=True)}

    def parse(self, record: Mapping[str, Any], layout: Layout) -> tuple[Pairs, range]:
        form = f"an example has x, a list of points with {self.dimensions} numbers each, and y, for all but the last"
        try:
            x, y = (torch.tensor([record[name]], dtype=torch.float32) for name in Pairs._fields)
        except (KeyError, TypeError, ValueError):
            raise ValueError(form) from None
        has_its_shapes = x.shape[2:] == (self.dimensions,) and y.dim() == 2 and x.shape[1] - y.shape[1] in (0, 1)
        if not has_its_shapes or not np.isfinite(x.numpy()).all() or not np.isfinite(y.numpy()).all():
            raise ValueError(form)
        return Pairs(x, F.pad(y, (0, x.shape[1] - y.shape[1]))), self.levels()

    def decode(self, problems: Pairs, tokens: Tensor) -> list[Any]:
        return tokens.tolist()

    def about(self) -> str:
        return (
            f"predict a linear function of {self.dimensions} numbers at each of {self.points} points, "
            "from its values at the points before"
        )
