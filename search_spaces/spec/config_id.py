"""The id of a configuration. Stored studies rest on it, so no change here may give one of theirs another id."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from search_spaces.spec.former_defaults import UNNAMED_IN_IDS

KINDS = ("task.kind", "model.kind", "train.optimizer.kind")
_NO_PART_OF_TRAINING = ("train.backend", "train.micro_batch", "task.unchecked")  # the gradients are the same


def config_id(effective: Mapping[str, Any], changed: Mapping[str, Any], optimizer_is_charged: bool) -> str:
    """A hash of the settings that have an effect and are not at their default, so a new setting changes no id.

    `effective` are the settings that have an effect, and `changed` those that differ from their default, both by path.
    `optimizer_is_charged` says whether any step pays FLOPs for its optimizer.
    """
    changed = {**{path: effective[path] for path in KINDS if path in effective}, **changed}
    hashed = {path: changed[path] for path in effective if path in changed and path not in UNNAMED_IN_IDS}
    for path, unnamed in UNNAMED_IN_IDS.items():
        if effective.get(path, unnamed) != unnamed:
            hashed[path] = effective[path]
    if not optimizer_is_charged:
        hashed.pop("train.charge_optimizer", None)
    for path in _NO_PART_OF_TRAINING:
        hashed.pop(path, None)
    return hashlib.sha256(json.dumps(hashed, sort_keys=True).encode()).hexdigest()[:12]
