"""The colors of the arms, which are the same in MLflow and in the report."""

# Okabe and Ito's palette, which stays distinct with any kind of color blindness, and then Tol's muted one.
_COLORS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"),
    *("#882255", "#999933", "#332288", "#44AA99", "#AA4499", "#117733"),
)


def nth_color(index: int) -> str:
    return _COLORS[index % len(_COLORS)]
