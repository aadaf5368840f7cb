"""Shuffled batches that all have one shape."""

from collections.abc import Iterator

import numpy as np

from helpers.data._dataset import Dataset


def epoch_indices(count: int, batch_size: int, *, seed: int = 0, epoch: int = 0) -> np.ndarray:
    """The examples in each of an epoch's batches, one row a batch. A last short one is dropped.

    The order depends on `seed` and `epoch` alone, so a resumed run can rebuild it.
    """
    if not 1 <= batch_size <= count:
        raise ValueError(f"batch_size must be from 1 to the {count} examples, got {batch_size}")
    order = np.random.default_rng([seed, epoch]).permutation(count)
    return order[: count - count % batch_size].reshape(-1, batch_size)


def batches(
    dataset: Dataset, batch_size: int, *, seed: int = 0, epoch: int = 0
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """One epoch of `(inputs, labels)`, in the order of `epoch_indices`."""
    indices = epoch_indices(len(dataset), batch_size, seed=seed, epoch=epoch)
    return ((dataset.inputs[rows], dataset.labels[rows]) for rows in indices)
