"""The three data sets that the lessons run on, and the switch between them."""

import os
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import numpy as np

from helpers.data._dataset import Dataset, Splits
from helpers.data._torchvision import SETS, read_split

_NAMES = ("digits", *SETS)
_DIGITS = tuple("0123456789")
_VALIDATION_SHARE = 1 / 30  # 2,000 of a full set's 60,000 training images


def chosen(name: str | None = None) -> str:
    """`name`, or else the variable COURSE_DATASET, or else "digits"."""
    source = "the data set" if name else "COURSE_DATASET"
    name = name or os.environ.get("COURSE_DATASET") or "digits"
    if name not in _NAMES:
        raise ValueError(f"{source} must be one of {', '.join(_NAMES)}; got {name!r}")
    return name


def load(name: str | None = None, *, root: str | os.PathLike[str] | None = None) -> Splits:
    """The fixed splits of "digits" (5,000, bundled), "mnist" or "fashion-mnist".

    Images are float32 in [0, 1], of shape (28, 28, 1). torchvision downloads the full sets to
    `root`: by default the variable COURSE_DATA_DIR, or else ~/.cache/jax-training-course.
    """
    name = chosen(name)
    if name == "digits":
        with (resources.files(__package__) / "digits.npz").open("rb") as file:
            stored = np.load(file)
            return _as_dataset(stored["images"], stored["labels"], _DIGITS).split()

    folder = Path(root or os.environ.get("COURSE_DATA_DIR") or "~/.cache/jax-training-course")
    full, test = (
        _as_dataset(*read_split(name, folder.expanduser(), train=train)) for train in (True, False)
    )
    return full.split(validation=_VALIDATION_SHARE, test=0)._replace(test=test)


def _as_dataset(images: np.ndarray, labels: np.ndarray, classes: Sequence[str]) -> Dataset:
    return Dataset(images[..., None] / np.float32(255), labels.astype(np.int32), tuple(classes))
