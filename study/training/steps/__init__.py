"""Taking training steps: the batches, the passes and the update. `step.py` defines a step, and the rest serves it."""
