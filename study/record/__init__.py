"""The ledger, which is the truth about a study, and its copies in storage and in MLflow."""
