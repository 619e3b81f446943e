"""The share of a training step's charged FLOPs that the fast paths really execute, by torch's counter."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from search_spaces.spec.schema import Eval
from study.training.interface import Assignment
from study.training.trainer import Trainer

TASKS = {
    "pointer, 7 states": {"kind": "pointer", "states": 7},
    "pointer, 64 states": {"kind": "pointer", "states": 64},
    "path-star": {"kind": "path_star"},
    "LEGO": {"kind": "lego"},
}
LAYERS = (1, 2, 3, 4, 8)


def executed_share(task: dict[str, object], layers: int) -> float:
    """The torch back end runs the same graph as the kernel. Tied and untied layers skip the same."""
    config = {"task": task, "model": {"width": 32, "mlp_ratio": 2, "depth": layers}, "budget": {"steps": 1}}
    trainer = Trainer(Assignment(config, 0, Eval(), backend="torch"), torch.device("cpu"))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        trainer.train_steps()
    return counter.get_total_flops() / trainer.state.flops


if __name__ == "__main__":
    for name, task in TASKS.items():
        print(f"{name}:", ", ".join(f"{layers} layers {executed_share(task, layers):.0%}" for layers in LAYERS))
