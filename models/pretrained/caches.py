"""Keys and values for writing token by token.

A layer stores them under its own number, so a layer that runs twice would overwrite them. Each unroll therefore has a
cache of its own.
"""

from typing import Any, Self

from models.pretrained.ends import Call, Ends
from models.pretrained.settings import Window


class Caches:
    def __init__(self, by_unroll: list[Any]) -> None:
        self._by_unroll = by_unroll

    @classmethod
    def of(cls, ends: Ends, window: Window, unrolls: int) -> Self | None:
        """None for a model whose memory is more than keys and values, such as a recurrent one."""
        from transformers.cache_utils import DynamicCache, DynamicLayer

        by_unroll = [DynamicCache(config=ends.model.config) for _ in range(unrolls)]
        places = by_unroll[0].layers
        has_a_place_for_each_layer = len(places) == len(ends.model.get_submodule(ends.path_of_the_layers))
        holds_keys_and_values = all(isinstance(place, DynamicLayer) for place in places)
        if not (ends.name_of_the_cache and has_a_place_for_each_layer and holds_keys_and_values):
            return None
        # The model reads the length so far from any layer's place. That of a dropped layer would stay empty.
        kept = [*window.stem, *window.looped, *window.coda]
        for dropped in set(range(len(places))).difference(kept):
            alike = (number for number in kept if type(places[number]) is type(places[dropped]))
            places[dropped] = places[next(alike, kept[0])]
        return cls(by_unroll)

    @property
    def outside_the_loop(self) -> Any:
        """The cache of the stem and the coda, which they share with the first unroll."""
        return self._by_unroll[0]

    def calls_in(self, unroll: int, calls: list[Call]) -> list[Call]:
        """The layers' arguments with this unroll's cache."""
        return [call.replacing(self.outside_the_loop, self._by_unroll[unroll]) for call in calls]
