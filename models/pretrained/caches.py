"""The key-value caches of a looped pretrained model, for generating token by token.

A layer stores its keys and values under its own index, so a layer that runs twice would overwrite them. Each unroll
therefore has a cache of its own.
"""

from typing import Any, Self

from models.pretrained.ends import Call, Ends
from models.pretrained.settings import Window


class Caches:
    def __init__(self, by_unroll: list[Any]) -> None:
        self._by_unroll = by_unroll

    @classmethod
    def of(cls, ends: Ends, window: Window, unrolls: int) -> Self | None:
        """Empty caches for this many unrolls. None for a model that caches other state, such as a recurrent one."""
        from transformers.cache_utils import DynamicCache, DynamicLayer

        by_unroll = [DynamicCache(config=ends.model.config) for _ in range(unrolls)]
        slots = by_unroll[0].layers
        has_a_slot_for_each_layer = len(slots) == len(ends.model.get_submodule(ends.layers_path))
        holds_keys_and_values = all(isinstance(slot, DynamicLayer) for slot in slots)
        if not (ends.cache_argument and has_a_slot_for_each_layer and holds_keys_and_values):
            return None
        # The model may read the cached length from any layer's slot, and a dropped layer's would stay empty.
        # So a dropped layer shares the slot of a layer that runs, one of the same type if there is one.
        used = [*window.stem, *window.looped, *window.coda]
        for dropped in set(range(len(slots))).difference(used):
            of_the_same_type = (number for number in used if type(slots[number]) is type(slots[dropped]))
            slots[dropped] = slots[next(of_the_same_type, used[0])]
        return cls(by_unroll)

    @property
    def outside_the_loop(self) -> Any:
        """The cache of the stem and the coda, which they share with the first unroll."""
        return self._by_unroll[0]

    def calls_in(self, unroll: int, calls: list[Call]) -> list[Call]:
        """The layers' arguments with this unroll's cache."""
        return [call.replacing(self.outside_the_loop, self._by_unroll[unroll]) for call in calls]
