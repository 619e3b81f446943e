"""Records a function's work on a card as a CUDA graph, which one call then repeats without the host."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch


class CaptureFailed(RuntimeError):
    """A capture broke off half-way. That can spoil CUDA's generator for the rest of the process."""


class CudaGraphs:
    """Its graphs share their memory, so a function must leave its results in tensors that were made before."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with _waiting_is_an_error():  # a rehearsal finds most of what would break a capture off
            work()
        try:
            # Ray's threads may call CUDA meanwhile.
            with (
                _no_collection(),
                torch.cuda.graph(graph, self._pool, _side_stream(), capture_error_mode="thread_local"),
            ):
                work()
        except RuntimeError as error:
            raise CaptureFailed(str(error)) from None
        return graph.replay


def leave_the_default_stream() -> None:
    """All later work of this thread runs on the stream that is captured.

    The default stream cannot be captured, and an eager step on it would leave nodes of autograd that spoil a capture.
    """
    _side_stream().wait_stream(torch.cuda.current_stream())
    torch.cuda.set_stream(_side_stream())


@cache
def _side_stream() -> torch.cuda.Stream:
    """A process has only one, as cuBLAS keeps a workspace for each that it has seen."""
    return torch.cuda.Stream()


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
