"""The ledger's copy in MLflow. Only this package knows MLflow."""
