"""Mirrors the structs of instruction.h and optimizer.h, field for field. Those files say what each field means."""

import ctypes
from typing import Any

import numpy as np

from models.fast.operations import Operation

ABSENT = -1
OUT_OF_RANGE = "a token, a position or a target is outside the range that the task's layout gives"
READOUT = "Readout"
CODES = {struct: code for code, struct in enumerate([*(each.__name__ for each in Operation.__subclasses__()), READOUT])}
"""Each instruction's opcode, by the name of the struct that runs it. The compiler is given the same list."""
RULES = ("adamw", "muon")
"""The update rules that the kernel has, in the order of the enum in optimizer.h."""


def _typed_fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


def _indices(names: str) -> list[tuple[str, Any]]:
    return _typed_fields(ctypes.c_int64, names)


def _pointers(names: str) -> list[tuple[str, Any]]:
    return _typed_fields(ctypes.c_void_p, names)


def _doubles(names: str) -> list[tuple[str, Any]]:
    return _typed_fields(ctypes.c_double, names)


class View(ctypes.Structure):
    _fields_ = _indices("offset stride")


class Sink(ctypes.Structure):
    _fields_ = (("view", View), *_indices("accumulate clear_offset clear_size"))


class Instruction(ctypes.Structure):
    _fields_ = (
        *_indices("code first_position position_step positions features input_features"),
        ("output", View),
        ("inputs", View * 3),
        *_indices("saved"),
        ("output_gradient", View),
        ("input_gradients", Sink * 3),
        *_pointers("weight bias"),
        *_indices("weight_gradient bias_gradient variant table_rows first_row row_step first_feature feature_step"),
        *_pointers("lookup"),
        *_indices("heads keys causal alibi first_key readout first_answer"),
        *_doubles("eps factor shift low high"),
    )


class Call(ctypes.Structure):
    _fields_ = (
        *_pointers("instructions"),
        *_indices("instruction_count examples first_example last_example length fields channels answers"),
        *_pointers("tokens positions hashes values workspace scratch"),
        *_indices("workspace_stride"),
        *_pointers("logits logit_gradients targets weights needed_answers"),
        *_indices("readouts ahead shortest bfloat16 skips_forward"),
        *_pointers("fresh carried last_logits gradients"),
        *_indices("gradient_count"),
        *_doubles("loss"),
        *_indices("out_of_range"),
    )


STEP = np.dtype([("whole", np.uintp), ("first", np.int64), ("examples", np.int64), ("lr", np.float64)])


class Slot(ctypes.Structure):
    _fields_ = (
        *_pointers("weight gradient average mean square steps"),
        *_indices("rule rows columns"),
        *_doubles("decay"),
    )


class Update(ctypes.Structure):
    _fields_ = (
        *_pointers("slots"),
        *_indices("slot_count"),
        *_pointers("scratch"),
        *_doubles("lr clip beta1 beta2 eps momentum"),
        ("newton_schulz", ctypes.c_double * 3),
        *_doubles("muon_scale"),
        *_indices("iterations"),
        *_doubles("ema"),
        *_pointers("averaged_steps"),
    )
