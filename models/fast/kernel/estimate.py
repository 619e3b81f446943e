"""Estimates from a graph's shapes whether the kernel takes a training step sooner than torch.

It reads no clock, so a trial gets the same back end each time, and repeats exactly. The figures are fitted to
`benchmarks/backends.py`. Times are in the FLOPs that the kernel would do meanwhile.
"""

from torch import nn

from models.fast.graph import Graph
from models.fast.kernel.program import training_program
from models.fast.operations import Attend

# A group keeps the activations of a vector's worth of examples, however small the batch is.
_MOST_WORKSPACE_VECTORS = 2**24  # 1 GB, with AVX-512
_PASSES = 3  # the backward pass has twice the products of the forward one
# What each of these costs in both passes, beside the products: an element of a value, and an attention weight.
_KERNEL_ELEMENT, _KERNEL_WEIGHT = 250, 100
_TORCH_ELEMENT, _TORCH_WEIGHT = 650, 500
_TORCH_NODE = 1.2e7  # what torch spends on a node in Python and in dispatch
_TORCH_PRODUCT = 1.15  # torch's time for a FLOP of a large matrix product
_PARALLEL_SHARE = 0.7  # of a core, that each further thread adds in torch


def kernel_is_faster(network: nn.Module, graph: Graph, examples: int, lanes: int, threads: int) -> bool:
    """`graph` is that of the largest training step, and `examples` is the size of its batch."""
    if training_program(graph, dict.fromkeys(network.parameters(), 0)).workspace > _MOST_WORKSPACE_VECTORS:
        return False
    in_the_kernel = 0.0
    in_torch = 0.0
    for node in graph.nodes:
        operation = node.operation
        flops = _PASSES * operation.flops(node.shape)
        elements = node.shape.size
        weights = operation.heads * len(node.positions) * len(operation.keys) if isinstance(operation, Attend) else 0
        in_the_kernel += flops + _KERNEL_ELEMENT * elements + _KERNEL_WEIGHT * weights
        in_torch += _TORCH_PRODUCT * flops + _TORCH_ELEMENT * elements + _TORCH_WEIGHT * weights
    lanes_of_a_thread = lanes * -(-examples // (lanes * threads))
    cores_in_torch = 1 + _PARALLEL_SHARE * (threads - 1)
    return in_the_kernel * lanes_of_a_thread < in_torch * examples / cores_in_torch + _TORCH_NODE * len(graph.nodes)
