"""Checks for lesson 12: NNX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from helpers.exercises._grading import Hint


class _Block(nnx.Module):
    def __init__(self) -> None:
        rngs = nnx.Rngs(0)
        self.linear = nnx.Linear(2, 2, kernel_init=nnx.initializers.zeros, rngs=rngs)
        self.norm = nnx.BatchNorm(2, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)


class _Network(nnx.Module):
    def __init__(self) -> None:
        self.stem, self.header, self.head = _Block(), _Block(), _Block()


def _paths(model: nnx.Module, wanted: Any) -> set[tuple[Any, ...]]:
    return {path for path, _ in nnx.to_flat_state(nnx.state(model, wanted))}


def _name(paths: set[tuple[Any, ...]]) -> str:
    return "/".join(min(paths))


def _check_filter(make_filter: Callable[[], Any]) -> None:
    model = _Network()
    found, parameters = _paths(model, make_filter()), _paths(model, nnx.Param)
    expected = {path for path in parameters if "head" in path or path[-1] == "bias"}
    if not found:
        raise Hint("Your filter matches nothing. A bare string is a tag, not part of a path.")
    if found - parameters:
        raise Hint(f"It selects {_name(found - parameters)}, which is not a parameter.")
    if found - expected:
        raise Hint(f"It selects {_name(found - expected)}, which should stay frozen.")
    if expected - found:
        raise Hint(f"It leaves out {_name(expected - found)}. Either condition should be enough.")


def _check_loop(fit: Callable[..., Any]) -> None:
    for scores in ([0.2, 0.5, 0.9, 0.4, 0.6], [0.7, 0.1, 0.3], [0.1, 0.2]):
        _check_one_run(fit, scores)


def _check_one_run(fit: Callable[..., Any], scores: list[float]) -> None:
    """Each epoch writes its number into a parameter and a statistic, to show what was kept."""
    epoch = 0

    def train_epoch(model: Any) -> None:
        nonlocal epoch
        epoch += 1
        if model.dropout.deterministic or model.norm.use_running_average:
            raise Hint(f"Epoch {epoch} trains in evaluation mode.")
        if model.linear.bias[0] != epoch - 1:
            raise Hint(f"Epoch {epoch} does not go on from the weights of the epoch before.")
        model.linear.bias[...] += 1
        model.norm.mean[...] += 1

    def score(model: Any) -> float:
        if not (model.dropout.deterministic and model.norm.use_running_average):
            raise Hint("The model is scored in training mode.")
        return [0.0, *scores][int(model.linear.bias[0])]

    result = fit(_Block(), train_epoch, score, len(scores))
    if epoch != len(scores):
        raise Hint(f"The loop was asked for {len(scores)} epochs and trained for {epoch}.")
    if not isinstance(result, _Block):
        raise Hint("Return a model, not its state.")
    best, kept = scores.index(max(scores)) + 1, int(result.linear.bias[0])  # type: ignore[index]
    if kept != best:
        raise Hint(
            f"Epoch {best} scored best, but the result has the weights of epoch {kept}. "
            "Does what you kept change as training goes on?"
        )
    if result.norm.mean[0] != best:
        raise Hint("The parameters are the best epoch's, but the running statistics are not.")


def _check_port(port: Callable[[Any], Any]) -> None:
    for seed, sizes in enumerate([(5, 7, 3), (4, 6, 2)]):
        with jax.default_matmul_precision("highest"):
            _check_one_port(port, np.random.default_rng(seed), *sizes)


def _check_one_port(
    port: Callable[[Any], Any], random: np.random.Generator, inputs: int, width: int, classes: int
) -> None:
    def draw(*shape: int) -> np.ndarray:
        return random.normal(size=shape).astype(np.float32)

    first = {"kernel": draw(inputs, width), "bias": draw(width)}
    norm = {"scale": draw(width), "bias": draw(width)}
    last = {"kernel": draw(width, classes), "bias": draw(classes)}
    stored = {"mean": draw(width), "var": 2 + draw(width) ** 2}
    x = draw(16, inputs)
    hidden = x @ first["kernel"] + first["bias"]

    def outputs(mean: Any, var: Any) -> np.ndarray:
        normalised = (hidden - mean) / np.sqrt(var + 1e-5) * norm["scale"] + norm["bias"]
        return np.maximum(normalised, 0) @ last["kernel"] + last["bias"]

    variables = {
        "params": {"Dense_0": first, "BatchNorm_0": norm, "Dense_1": last},
        "batch_stats": {"BatchNorm_0": stored},
    }
    model = port(jax.tree.map(jnp.asarray, variables))
    if not (isinstance(model, nnx.Module) and callable(model)):
        raise Hint("Return an nnx.Module that can be called on a batch.")

    model.eval()
    found = np.asarray(model(x))
    if found.shape != (len(x), classes):
        raise Hint(
            f"The weights are for {classes} classes, but the output's shape is {found.shape}."
        )
    if np.allclose(found, outputs(0, 1), atol=1e-3):
        raise Hint("The parameters arrived, but BatchNorm still has its initial statistics.")
    if not np.allclose(found, outputs(**stored), atol=1e-3):
        raise Hint("The outputs differ from Linen's. Is every layer loaded, and in the same order?")

    model.train()
    model(x)
    model.eval()
    moved = 0.8 * stored["mean"] + 0.2 * hidden.mean(0), 0.8 * stored["var"] + 0.2 * hidden.var(0)
    if not np.allclose(model(x), outputs(*moved), atol=1e-3):
        raise Hint(
            "Evaluation agrees, but after a batch in training mode it does not. "
            "A layer's settings are not among its variables."
        )


CHECKS = {"12.1": _check_filter, "12.2": _check_loop, "12.3": _check_port}
