"""Estimates from a graph's shapes whether the kernel runs a training step faster than torch.

The estimate measures no time, so a trial always gets the same back end and is reproducible. The constants are fitted to
`benchmarks/backends.py`. The unit of time is the time that the kernel takes for one FLOP.
"""

from torch import nn

from models.fast.graph import Graph
from models.fast.kernel.program import training_program
from models.fast.operations import Attend

# The workspace holds the activations of a full group of examples, however small the batch is.
_MOST_WORKSPACE_VECTORS = 2**24  # 1 GB, with AVX-512
_PASSES = 3  # the backward pass has twice the products of the forward one
# The cost of one element of a value and of one attention weight, over both passes and without the matrix products.
_KERNEL_ELEMENT, _KERNEL_WEIGHT = 250, 100
_TORCH_ELEMENT, _TORCH_WEIGHT = 450, 500
_TORCH_NODE = 1e7  # what torch spends on a node in Python and in dispatch
_TORCH_PRODUCT = 0.95  # torch's time for a FLOP of a large matrix product
_PARALLEL_SHARE = 0.7  # the fraction of a core that each additional thread adds in torch


def kernel_is_faster(network: nn.Module, graph: Graph, examples: int, lanes: int, threads: int) -> bool:
    """Whether the kernel should beat torch on `graph`, the largest training step, with a batch of `examples`."""
    if training_program(graph, dict.fromkeys(network.parameters(), 0)).workspace > _MOST_WORKSPACE_VECTORS:
        return False
    kernel_time = 0.0
    torch_time = 0.0
    for node in graph.nodes:
        operation = node.operation
        flops = _PASSES * operation.flops(node.shape)
        elements = node.shape.size
        weights = operation.heads * len(node.positions) * len(operation.keys) if isinstance(operation, Attend) else 0
        kernel_time += flops + _KERNEL_ELEMENT * elements + _KERNEL_WEIGHT * weights
        torch_time += _TORCH_PRODUCT * flops + _TORCH_ELEMENT * elements + _TORCH_WEIGHT * weights
    # So far the times are for one example. The kernel pays for whole groups, and torch has a fixed cost for each node.
    lanes_per_thread = lanes * -(-examples // (lanes * threads))
    torch_speedup = 1 + _PARALLEL_SHARE * (threads - 1)
    kernel_step = kernel_time * lanes_per_thread
    torch_step = torch_time * examples / torch_speedup + _TORCH_NODE * len(graph.nodes)
    return kernel_step < torch_step
