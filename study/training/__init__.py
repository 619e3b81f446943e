"""One trial: its steps, evaluations and checkpoints. Nothing here knows Ray, Optuna or MLflow."""
