"""The search and the confirm phase. Only this package knows Ray Tune and Optuna."""
