"""A vectorized CPU kernel that runs a graph forwards and backwards, built on first use.

A small transformer in torch mostly waits for calls and for memory. Here one call is a whole step, and each lane of
a vector holds one example. So norms, softmax and attention need no shuffle whatever the sizes, and a group of
examples goes through every block and back while it is in the cache.
"""
