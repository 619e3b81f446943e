"""Which of a network's matrices Muon updates, and the FLOPs of that update."""

from collections.abc import Sequence

from torch import nn

NEWTON_SCHULZ_ITERATIONS = 5


def hidden_matrices(network: nn.Module) -> list[str]:
    """The names of all matrices that are called a weight, except those of embeddings and of a layer called head."""
    names = []
    for name, parameter in network.named_parameters():
        # A parametrization keeps what it computes a weight from under LAYER.parametrizations.weight.
        path, computed, own_name = name.partition(".parametrizations.")
        if not computed:
            path, _, own_name = name.rpartition(".")
        is_hidden = not isinstance(network.get_submodule(path), nn.Embedding | nn.EmbeddingBag)
        is_hidden &= path.rpartition(".")[2] != "head"
        is_a_matrix = parameter.dim() == 2 and not (computed and 1 in parameter.shape)
        if is_hidden and is_a_matrix and "weight" in own_name:
            names.append(name)
    return names


def muon_flops(shape: Sequence[int]) -> int:
    """FLOPs of orthogonalizing the update of one matrix. Each iteration has three products."""
    short, long = sorted(shape)
    return NEWTON_SCHULZ_ITERATIONS * 2 * short**2 * (2 * long + short)
