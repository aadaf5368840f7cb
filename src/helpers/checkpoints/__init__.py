"""Checkpoints that are whole after a crash and strict when loaded. Orbax stores the arrays."""

from helpers.checkpoints._directory import CheckpointError, steps
from helpers.checkpoints._load import details, load_variables, restore, restore_partial
from helpers.checkpoints._save import save

__all__ = [
    "CheckpointError",
    "details",
    "load_variables",
    "restore",
    "restore_partial",
    "save",
    "steps",
]
