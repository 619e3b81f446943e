"""The networks as they are defined, in plain torch. Read `layers`, `block` and `transformer`, in that order.

`fast` gives the same results sooner, and nothing here knows of it.
"""
