"""A resolved space as a file that reads back as the same space."""

import yaml

from search_spaces.spec.schema import Space


def to_yaml(space: Space) -> str:
    data = space.model_dump(mode="json", exclude_none=True)
    data.setdefault("asha", False)
    data["arms"] = {name: {k: v for k, v in arm.items() if v not in ({}, [])} for name, arm in data.pop("arms").items()}
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True, default_flow_style=None, width=110)
