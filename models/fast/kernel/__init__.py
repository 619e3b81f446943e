"""A vectorized CPU kernel that runs a graph's forward and backward pass. It is compiled on first use.

In torch, a small transformer spends most of its time on dispatch and on memory traffic. Here one call runs a whole
step, and each lane of a SIMD vector holds one example. So norms, softmax and attention need no shuffles at any size.

The examples that share a vector are called a group. A group goes through every block and back while it is in the CPU
cache. Its activations and their gradients are in the workspace, and an operation's temporaries in the scratch memory.
"""
