"""The scaling laws that can be fitted, as far as validating a space must know them."""

from typing import Literal

LawName = Literal["compute", "size", "depth"]


def unknowns(law: LawName, families: int) -> int:
    """How many numbers a fit must find. It needs more different runs than that."""
    return {"compute": 1 + 2 * families, "size": 5, "depth": 6}[law]
