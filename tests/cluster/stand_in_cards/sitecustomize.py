"""Makes a node's logical GPUs act as cards, in each process that has this folder on its path. Trials use the CPU.

STAND_IN_CARDS names a folder. A file there that is named after a card's id makes that card fail, with the file's text.
"""

import importlib.abc
import importlib.machinery
import os
import sys
from pathlib import Path


def failure():
    path = Path(os.environ["STAND_IN_CARDS"], os.environ.get("CUDA_VISIBLE_DEVICES") or "none")
    return path.read_text() if path.exists() else ""


def device(module):
    prepare = module.prepare
    module.why_no_gpu = lambda: ""
    module.prepare = lambda threads, gpu: prepare(threads, gpu=False)


def gpu_health(module):
    class Card:
        """What `Tensor.to` is given."""

    known_good_step = module.known_good_step
    to = module.torch.Tensor.to

    def moved(tensor, *arguments, **options):
        if arguments[:1] == (Card,):
            raise RuntimeError(failure())
        return to(tensor, *arguments, **options)

    module.torch.Tensor.to = moved
    module.known_good_step = lambda on: known_good_step(Card if failure() else on)
    module.gpu_support = lambda: module.GpuSupport(bfloat16="STAND_IN_BFLOAT16" in os.environ)


def gpu_need(module):
    module.measure_need = lambda *_: module.GpuNeed(gpu_bytes=80, trial_bytes=1, busy=0.01)


def trainer(module):
    advance = module.Trainer.advance

    def unless_it_fails(*arguments):
        if failure():
            raise RuntimeError(failure())
        return advance(*arguments)

    module.Trainer.advance = unless_it_fails


EDITS = {f"study.training.{edit.__name__}": edit for edit in (device, gpu_health, gpu_need, trainer)}


class AfterImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name not in EDITS:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), EDITS[name](module))
        return spec


sys.meta_path.insert(0, AfterImport())
