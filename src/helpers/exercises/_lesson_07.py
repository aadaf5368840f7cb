"""Checks for lesson 07. `vmap` with an axis name stands in for any number of devices."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from helpers.exercises._grading import Hint
from helpers.exercises._probes import trees_close, trees_equal


def _on_devices(function: Callable[..., Any], *shards: np.ndarray) -> list[np.ndarray]:
    """The two results of `function`, each with a device axis."""
    with jax.default_matmul_precision("highest"):
        results = jax.jit(jax.vmap(function, axis_name="devices"))(*shards)
    if not isinstance(results, tuple | list) or len(results) != 2:
        raise Hint("Return two results, in the order that the task gives.")
    return [np.asarray(result) for result in results]


def _everywhere(results: np.ndarray, expected: Any) -> bool:
    return all(trees_close(result, expected, rtol=1e-3, atol=1e-5) for result in results)


def _check_split(split_batch: Callable[..., Any]) -> None:
    rng = np.random.default_rng(0)
    batch = {"images": rng.integers(99, size=(12, 5, 2)), "extra": (np.arange(12),)}
    for count in (3, 2):
        found = split_batch(batch, count)
        expected = jax.tree.map(lambda leaf, n=count: np.stack(np.split(leaf, n)), batch)
        if not isinstance(found, dict) or len(jax.tree.leaves(found)) != 2:
            raise Hint("Return a pytree of the same structure, with one array for each leaf.")
        for got, wanted in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            if np.shape(got) != wanted.shape:
                raise Hint(f"For {count} devices I expected {wanted.shape}, not {np.shape(got)}.")
        if not trees_equal(found, expected):
            raise Hint("The shapes are right, but device 0 should get the first examples.")
    try:
        split_batch({"images": np.zeros((10, 6))}, 4)
    except ValueError:
        return
    raise Hint("10 examples do not divide among 4 devices, and that should be a ValueError.")


def _check_clipped_step(step: Callable[..., Any]) -> None:
    rng, losses_right = np.random.default_rng(1), True
    # The first gradient is too small to clip, and shows its scale. The second is clipped.
    for count, size in ((3, 0.02), (2, 5.0)):
        x = rng.normal(size=(count, 4, 5)).astype(np.float32)
        y = size * rng.normal(size=(count, 4)).astype(np.float32)
        weights = size * rng.normal(size=5).astype(np.float32)
        residuals = x @ weights - y
        gradient = 2 * (residuals[..., None] * x).mean((0, 1))
        clipped = gradient / max(1, np.linalg.norm(gradient))

        new, losses = _on_devices(step, np.stack([weights] * count), x, y)
        if new.shape != (count, 5):
            raise Hint("The first result should be the new weights, in their old shape.")
        used = (weights - new) / 0.1
        if not _everywhere(used, used[0]):
            raise Hint("The replicas now differ: each device applies a gradient of its own.")
        if _everywhere(used, count * gradient):
            raise Hint(f"On {count} devices the update is {count} times too large.")
        if not _everywhere(used, clipped):
            if _everywhere(used, gradient):
                raise Hint("A large gradient is no longer clipped.")
            raise Hint("The update is not one device's. Whose gradient has its norm measured?")
        losses_right &= _everywhere(losses, np.mean(residuals**2))
    if not losses_right:
        raise Hint("The weights are right. The loss is not yet that of the whole batch.")


def _check_statistics(statistics: Callable[..., Any]) -> None:
    rng = np.random.default_rng(2)
    for lengths in ([6, 6], [6, 5, 2], [4, 1, 6, 0]):
        count = len(lengths)
        mask = np.arange(6) < np.array(lengths)[:, None]
        x = (rng.normal(size=(count, 6, 3)) + np.arange(count)[:, None, None]).astype(np.float32)
        x[~mask] = 40
        mean, variance = _on_devices(statistics, x, mask)
        if mean.shape != (count, 3) or variance.shape != (count, 3):
            raise Hint("The mean and the variance should each have one entry for every feature.")
        if not (np.isfinite(mean).all() and np.isfinite(variance).all()):
            raise Hint("A device with no real rows divides by zero. When should you divide?")
        if not _everywhere(mean, x[mask].mean(0)):
            if _everywhere(mean, x.mean((0, 1))) and not mask.all():
                raise Hint("The mean counts the padding rows.")
            if mask.all():
                raise Hint("Every device should return the mean over all the devices' rows.")
            raise Hint("The mean is wrong when the devices hold unequal numbers of real rows.")
        if not _everywhere(variance, x[mask].var(0)):
            if mask.all():
                raise Hint("The mean is right. Around which mean does each device measure spread?")
            raise Hint("The variance is right without padding, and wrong with it.")


CHECKS = {"07.1": _check_split, "07.2": _check_clipped_step, "07.3": _check_statistics}
