"""What to train next: the planner, Optuna's sampler and ASHA. Nothing here knows Ray."""
