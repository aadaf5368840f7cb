"""What a run knows besides its state, and how `fit` takes that up again from a checkpoint."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from helpers import checkpoints
from helpers.checkpoints._directory import Damaged, Directory, locate
from helpers.checkpoints._save import set_aside

History = dict[str, list[float]]


@dataclass
class Record:
    """Saved with each checkpoint, as its `details`."""

    settings: dict[str, Any]  # all that must be the same for a run to resume
    done: int = 0  # steps so far, which fixes the epoch and the place in its order
    position: str | None = None  # a Grain iterator's state
    history: History = field(default_factory=dict)
    sums: dict[str, float] = field(default_factory=dict)  # of this epoch's metrics so far

    def add_steps(self, metrics: dict[str, np.ndarray]) -> None:
        self.done += len(metrics["loss"])
        for name, values in metrics.items():
            # One at a time, so that the rounding does not depend on where a chunk ended.
            for value in values.tolist():
                self.sums[name] = self.sums.get(name, 0.0) + value

    def end_epoch(self, steps: int, validation: dict[str, float]) -> dict[str, float]:
        epoch = {name: total / steps for name, total in self.sums.items()}
        epoch |= {f"validation_{name}": value for name, value in validation.items()}
        for name, value in epoch.items():
            self.history.setdefault(name, []).append(value)
        self.sums = {}
        return epoch


def resume(directory: Directory, state: Any, fresh: Record) -> tuple[Any, Record]:
    """The newest checkpoint that can be read; `state` and `fresh` if there never was one."""
    damaged: dict[int, Damaged] = {}
    for step in reversed(checkpoints.steps(directory)):
        try:
            record = _same_run(directory, checkpoints.details(directory, step=step), fresh)
            state = checkpoints.restore(directory, state, step=step)
        except Damaged as error:
            damaged[step] = error
            continue
        for bad, fault in damaged.items():
            kept = set_aside(directory, bad)
            warnings.warn(f"{fault} It is kept as {kept}. Resuming from step {step}.", stacklevel=3)
        return state, record
    if damaged:
        faults = "\n".join(map(str, damaged.values()))
        raise checkpoints.CheckpointError(
            f"No checkpoint can be read. To start again, use a new directory.\n{faults}"
        )
    return state, fresh


def _same_run(directory: Directory, details: Any, fresh: Record) -> Record:
    if not isinstance(details, dict) or details.keys() != vars(fresh).keys():
        raise ValueError(f"the checkpoints in {locate(directory)} were not written by fit")
    saved, now = details["settings"], fresh.settings
    changed = [
        f"\n  {name}: was {saved.get(name)}, is now {now.get(name)}"
        for name in saved | now
        if saved.get(name) != now.get(name)
    ]
    if changed:
        raise ValueError(
            f"cannot resume the run in {locate(directory)} with other settings:{''.join(changed)}\n"
            "Put them back, or start a new run in a new directory."
        )
    return Record(**details)
