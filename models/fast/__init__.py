"""Fast paths: optional back ends that compute the reference's results faster. `choice.py` picks among them.

`tracing.py` turns a network into a graph, which `pruned.py` runs in torch and `kernel/` runs in C++.
"""
