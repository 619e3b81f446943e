"""Records a function's work on a card as a CUDA graph, which one call then repeats without the host."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch


class CudaGraphs:
    """Its graphs share their memory, so a function must leave its results in tensors that were made before."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with _on_the_side() as stream:
            work()  # libraries set themselves up for each stream
            with _waiting_is_an_error():  # a capture that fails half-way can spoil CUDA's generator
                work()
            # Ray's threads may call CUDA meanwhile.
            with _no_collection(), torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                work()
        return graph.replay


@cache
def _side_stream() -> torch.cuda.Stream:
    """A process has only one, as cuBLAS keeps a workspace for each that it has seen."""
    return torch.cuda.Stream()


@contextmanager
def _on_the_side() -> Iterator[torch.cuda.Stream]:
    """The default stream cannot be captured."""
    stream = _side_stream()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            yield stream
    finally:
        torch.cuda.current_stream().wait_stream(stream)


@contextmanager
def _waiting_is_an_error() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


@contextmanager
def _no_collection() -> Iterator[None]:
    """To free an earlier trial's graph during a capture is an error."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
