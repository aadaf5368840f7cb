"""Score or predict every example, in batches of one shape."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
import optax

from helpers.training._feed import as_arguments, as_arrays, first_batch
from helpers.training._steps import named_metrics


def evaluate(
    state: Any, data: Any, *, eval_step: Callable[..., Any] | None = None, batch_size: int = 256
) -> dict[str, float]:
    """The mean of each metric over every example of `data`.

    `eval_step(state, *batch)` returns one loss an example, or a dict of such arrays. The default
    gives a classifier's loss and accuracy from a TrainState, with `batch_stats` if it has them.
    """
    totals: dict[str, float] = {}
    count = 0
    for size, metrics in _apply_padded(eval_step or _classify, state, data, batch_size):
        count += size
        for name, values in named_metrics(metrics).items():
            per_example = values.astype(np.float64).reshape(size, -1).mean(axis=1)
            totals[name] = totals.get(name, 0.0) + float(per_example.sum())
    return {name: total / count for name, total in totals.items()}


def predict(
    apply: Callable[..., Any], variables: Any, inputs: Any, *, batch_size: int = 256
) -> Any:
    """`apply(variables, inputs)` as NumPy arrays, computed a batch at a time."""
    outputs = [output for _, output in _apply_padded(apply, variables, (inputs,), batch_size)]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *outputs)


def metric_names(eval_step: Any, state: Any, data: Any, batch_size: int) -> list[str]:
    batch = first_batch(_in_order(data, batch_size))
    return list(named_metrics(_per_example.eval_shape(eval_step or _classify, state, batch)))


def _classify(state: Any, *batch: jax.Array) -> dict[str, jax.Array]:
    if not hasattr(state, "apply_fn") or len(batch) != 2:
        raise TypeError(
            "only a TrainState and (inputs, labels) can be scored by default: "
            "pass eval_step(state, *batch), which returns one loss an example"
        )
    inputs, labels = batch
    variables = {name: getattr(state, name, None) for name in ("params", "batch_stats")}
    logits = state.apply_fn({k: v for k, v in variables.items() if v is not None}, inputs)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return {"loss": loss, "accuracy": logits.argmax(-1) == labels}


def _apply_padded(
    fn: Callable[..., Any], state: Any, data: Any, batch_size: int
) -> Iterator[tuple[int, Any]]:
    """Pad a short batch with copies of its last example, and mask them out of the result."""
    full = 0
    for batch in _in_order(data, batch_size):
        size = len(jax.tree.leaves(batch)[0])
        full = max(full, size)
        rows = np.minimum(np.arange(full), size - 1)
        padded = jax.tree.map(lambda array, rows=rows: np.asarray(array)[rows], batch)
        result = jax.device_get(_per_example(fn, state, padded))
        yield size, jax.tree.map(lambda values, size=size: values[:size], result)
    if not full:
        raise ValueError("there are no examples to evaluate")


@functools.partial(jax.jit, static_argnums=0)
def _per_example(fn: Callable[..., Any], state: Any, batch: Any) -> Any:
    result, size = fn(state, *batch), len(jax.tree.leaves(batch)[0])
    if any(np.shape(values)[:1] != (size,) for values in jax.tree.leaves(result)):
        raise ValueError(
            "the function must return one value an example, not their mean, "
            "so that the padding in the last batch can be left out"
        )
    return result


def _in_order(data: Any, batch_size: int) -> Iterable[tuple[Any, ...]]:
    arrays = as_arrays(data)
    if arrays is None:
        return map(as_arguments, data)
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, got {batch_size}")
    starts = range(0, len(jax.tree.leaves(arrays)[0]), batch_size)
    return (jax.tree.map(lambda a, i=i: a[i : i + batch_size], arrays) for i in starts)
