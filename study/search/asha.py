"""ASHA's rule, on rungs that are rebuilt from the ledger (Li et al., "A System for Massively Parallel
Hyperparameter Tuning").

Tune's own scheduler loses its rungs on restore, lets ties and NaN through, and judges the second trial against
a single rival.
"""

import math
from bisect import bisect_right, insort
from collections import defaultdict

from search_spaces.spec.schema import Asha


class Rungs:
    """The costs that the trials of one search had at each rung. Lower is better."""

    def __init__(self, settings: Asha) -> None:
        self.settings = settings
        self._costs: dict[int, list[float]] = defaultdict(list)

    def add(self, rung: int, cost: float) -> bool:
        """Records a cost, and says whether its trial goes on. A tie goes to the trial that came first."""
        costs = self._costs[rung]
        ahead = bisect_right(costs, cost)
        insort(costs, cost)
        too_few_to_judge = len(costs) < self.settings.min_trials
        promoted = math.ceil(len(costs) / self.settings.reduction)
        return too_few_to_judge or ahead < promoted

    def withdraw(self, rung: int, cost: float) -> None:
        """Removes the cost of a trial that can no longer win, so that it stops no other trial."""
        self._costs[rung].remove(cost)
