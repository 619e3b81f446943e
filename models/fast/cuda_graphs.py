"""Captures a function's GPU work as a CUDA graph, which a single call then replays without running Python."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch


class CaptureFailed(RuntimeError):
    """A capture failed partway. That can corrupt CUDA's random generator for the rest of the process."""


class CudaGraphs:
    """Captures functions as CUDA graphs, and returns their replays.

    The graphs share one memory pool, so a function must write its results into tensors that were allocated earlier.
    """

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with _syncing_is_an_error():  # a warm-up run finds most of what would make the capture fail
            work()
        try:
            # The error mode is thread-local because Ray's threads may call CUDA during the capture.
            with (
                _no_garbage_collection(),
                torch.cuda.graph(graph, self._pool, _side_stream(), capture_error_mode="thread_local"),
            ):
                work()
        except RuntimeError as error:
            raise CaptureFailed(str(error)) from None
        return graph.replay


def leave_the_default_stream() -> None:
    """Moves all later work of this thread to the side stream on which graphs are captured.

    The default stream cannot be captured, and an eager step on it would leave autograd nodes that break a capture.
    """
    _side_stream().wait_stream(torch.cuda.current_stream())
    torch.cuda.set_stream(_side_stream())


@cache
def _side_stream() -> torch.cuda.Stream:
    """The stream for captures. A process has only one, because cuBLAS keeps a workspace for each stream it sees."""
    return torch.cuda.Stream()


@contextmanager
def _syncing_is_an_error() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Pauses the garbage collector, because freeing an earlier trial's CUDA graph during a capture is an error."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
