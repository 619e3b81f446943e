"""The reference networks, in plain torch. Read `layers`, `block` and `transformer`, in that order.

The package `fast` computes the same results faster. No reference module imports it.
"""
