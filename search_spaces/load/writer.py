"""A resolved space as a file that reads back as the same space."""

import yaml

from search_spaces.spec.schema import Space


def to_yaml(space: Space) -> str:
    data = space.model_dump(mode="json", exclude_none=True)
    data.setdefault("asha", False)
    arms = data.pop("arms")  # put back below, so that they come last
    data["arms"] = {}
    for name, arm in arms.items():
        data["arms"][name] = {key: value for key, value in arm.items() if value not in ({}, [])}
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True, default_flow_style=None, width=110)
