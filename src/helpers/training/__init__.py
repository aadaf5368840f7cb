"""Training as plain functions: a state, a step, evaluation."""

from helpers.training._recipe import accuracy, create_state, reference_optimizer, train_step
from helpers.training._stateful import (
    StatefulTrainState,
    create_stateful_state,
    stateful_train_step,
)

__all__ = [
    "StatefulTrainState",
    "accuracy",
    "create_state",
    "create_stateful_state",
    "reference_optimizer",
    "stateful_train_step",
    "train_step",
]
