"""The scaling laws that can be fitted, as far as validating a space must know them."""

from typing import Literal

LawName = Literal["compute", "size", "depth"]


def unknowns(law: LawName, families: int) -> int:
    """The number of parameters that a fit of the law must find. A fit needs more distinct runs than that."""
    return {"compute": 1 + 2 * families, "size": 5, "depth": 6}[law]
