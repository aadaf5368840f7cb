"""Training as plain functions: a state, a step, evaluation."""

from helpers.training._recipe import accuracy, create_state, reference_optimizer, train_step

__all__ = ["accuracy", "create_state", "reference_optimizer", "train_step"]
