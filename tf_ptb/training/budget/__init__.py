"""Plans hyperparameters for a compute budget, and fits a run into --minutes."""
