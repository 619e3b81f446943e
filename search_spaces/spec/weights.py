"""A checkpoint as a file: safetensors with a JSON header, so that nothing is ever unpickled.

Tensors are named `PART.NAME`, and the weights are the part `model`. This module is in this layer because a space can
name a checkpoint as a donor.
"""

import json
from contextlib import suppress
from typing import Any

import safetensors.numpy
import safetensors.torch
import torch
from torch import Tensor

from search_spaces.spec.former_defaults import record_defaults_of_format_2, record_shared_start
from search_spaces.spec.trial import TrialConfig
from tasks.errors import BadInput
from tasks.reading.files import Files

FORMAT = 3

Parts = dict[str, dict[str, Tensor]]


def pack(header: dict[str, Any], parts: Parts) -> bytes:
    """A checkpoint's file, from its header and its tensors by part and name."""
    tensors = {}
    for part, named in parts.items():
        for name, tensor in named.items():
            # Each is a copy, as safetensors refuses the shared memory of tied weights.
            tensors[f"{part}.{name}"] = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
    metadata = {"study": json.dumps({"format": FORMAT, **header}, sort_keys=True)}
    try:  # this gives the same bytes as safetensors.torch, several times faster
        return safetensors.numpy.save({name: tensor.numpy() for name, tensor in tensors.items()}, metadata)
    except TypeError:  # numpy has no bfloat16
        return safetensors.torch.save(tensors, metadata)


def _metadata(data: bytes) -> Any:
    """The metadata of a safetensors file, which that library reads only from a path.

    Such a file begins with the size of its JSON header, in 8 bytes.
    """
    size = int.from_bytes(data[:8], "little")
    return json.loads(data[8 : 8 + size])["__metadata__"]


def unpack(data: bytes, source: str = "This") -> tuple[dict[str, Any], Parts]:
    """A checkpoint's header in the current format, and its tensors by part. `source` names the file in messages."""
    try:
        tensors = safetensors.torch.load(data)
        header = json.loads(_metadata(data)["study"])
        version = int(header.pop("format"))
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError, AttributeError) as error:
        raise BadInput(f"{source} is not a study's checkpoint, or it is damaged: {error}") from None
    if version > FORMAT:
        raise BadInput(f"{source} has checkpoint format {version}, and this version reads up to {FORMAT}. Upgrade it.")
    if version <= 1:
        _upgrade_format_1(header)
    if version <= 2:
        record_defaults_of_format_2(header.get("config", {}))
    parts: Parts = {"model": {}}  # which is empty where a pretrained model has not trained
    for path, tensor in tensors.items():
        part, _, name = path.partition(".")
        parts.setdefault(part, {})[name] = tensor
    return header, parts


def _upgrade_format_1(header: dict[str, Any]) -> None:
    header["splits"] = "streams"
    for evaluation in header.get("history", []):
        evaluation[2:] = evaluation[2:] or [1]  # the points of its stage's curve that it stands for
    record_shared_start(header.get("config", {}))
    if not header.get("hardest"):
        with suppress(ValueError):  # the config may need a plug-in that this process has not run
            header["hardest"] = TrialConfig.of(header.get("config", {}), Files()).trained.hardest
