"""Estimates from a graph's shapes whether the kernel takes a training step sooner than torch.

It reads no clock, so a trial gets the same back end each time, and repeats exactly. The figures are fitted to
`benchmarks/backends.py`. Times are in the FLOPs that the kernel would do meanwhile.
"""

from torch import nn

from models.fast.graph import Graph
from models.fast.kernel.program import training_program

# A group keeps the activations of a vector's worth of examples, however small the batch is.
_MOST_WORKSPACE_VECTORS = 2**24  # 1 GB, with AVX-512
_PASSES = 3  # the backward pass has twice the products of the forward one
_KERNEL_ELEMENT = 60  # what an element of any value costs, beside the products, in both passes
_TORCH_ELEMENT = 200
_TORCH_NODE = 2.5e6  # what torch spends on a node in Python and in dispatch
_TORCH_PRODUCT = 1.15  # torch's time for a FLOP of a large matrix product
_PARALLEL_SHARE = 0.7  # of a core, that each further thread adds in torch
_CACHED_ROW = 4096  # features. A layer that is this wide takes the kernel twice as long for each FLOP


def kernel_is_faster(network: nn.Module, graph: Graph, examples: int, lanes: int, threads: int) -> bool:
    """`graph` is that of the largest training step, and `examples` is the size of its batch."""
    if training_program(graph, dict.fromkeys(network.parameters(), 0)).workspace > _MOST_WORKSPACE_VECTORS:
        return False
    in_the_kernel = 0.0
    in_torch = 0.0
    for node in graph.nodes:
        flops = _PASSES * node.operation.flops(node.shape)
        out_of_the_cache = min(1, max(node.features, node.shape.input_features) / _CACHED_ROW)
        in_the_kernel += (flops + _KERNEL_ELEMENT * node.shape.size) * (1 + out_of_the_cache)
        in_torch += _TORCH_PRODUCT * flops + _TORCH_ELEMENT * node.shape.size
    lanes_of_a_thread = lanes * -(-examples // (lanes * threads))
    cores_in_torch = 1 + _PARALLEL_SHARE * (threads - 1)
    return in_the_kernel * lanes_of_a_thread < in_torch * examples / cores_in_torch + _TORCH_NODE * len(graph.nodes)
