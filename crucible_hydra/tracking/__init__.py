"""The metrics collector and all use of MLflow."""
