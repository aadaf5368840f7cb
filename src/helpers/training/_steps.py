"""Run many steps in one call to the device, and find the step that went wrong."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, subjaxprs
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from helpers._trees import differences, leaves_by_path, same_structure
from helpers.training._feed import Chunk, Feed

Step = Callable[..., tuple[Any, Any]]

_SECONDS_A_CALL = 0.5  # Python must get a turn, to draw the bar and to notice an interrupt


class NonFiniteError(FloatingPointError):
    """Training met a NaN or an infinity. `step(error.state, *error.batch)` makes it again."""

    def __init__(self, message: str, state: Any = None, batch: Any = (), step: int = 0) -> None:
        super().__init__(message)
        self.state, self.batch, self.step = state, batch, step


class Runner:
    """Holds what every chunk of one run shares: the step, the mesh and the data on the device."""

    def __init__(self, step: Step, state: Any, feed: Feed, mesh: Mesh | None) -> None:
        self.step, self.mesh, self.stride = step, _automatic(mesh, feed.first), 4
        traced = _jit(_call, 1).trace(step, state, feed.first)
        new_state, metrics = traced.out_info
        self.names = tuple(metrics)
        self.start = self._place(_with_settled_types(state, new_state))
        on_cpu = (mesh.devices.flat[0] if mesh else jax.devices()[0]).platform == "cpu"
        # On a CPU, XLA runs a convolution's gradient several times slower inside a loop.
        self.looped = not (on_cpu and _convolves(traced.jaxpr.jaxpr))
        self.resident = self._place(feed.resident)

    def _place(self, tree: Any, *axes: Any) -> Any:
        return jax.device_put(tree, self.mesh and NamedSharding(self.mesh, PartitionSpec(*axes)))

    def run(self, state: Any, chunk: Chunk, done: int) -> Iterator[tuple[Any, dict[str, Any]]]:
        """After each call, the state and its steps' metrics. `done` steps came before the chunk."""
        across = self.mesh and self.mesh.axis_names
        chunk = chunk._replace(arrays=self.resident or self._place(chunk.arrays, None, across))
        start = 0
        while start < chunk.size:
            span, began = range(start, min(chunk.size, start + self.stride)), time.perf_counter()
            new_state, metrics = self._advance(state, chunk, span)
            if _fault(state, new_state, metrics):
                raise self._replay(state, chunk, span, done)
            self.stride = 1 + int(len(span) * _SECONDS_A_CALL / (time.perf_counter() - began))
            state, start = new_state, span.stop
            yield state, metrics

    def _advance(self, state: Any, chunk: Chunk, span: range) -> tuple[Any, dict[str, Any]]:
        shared = self.step, self.mesh, self.names, chunk.arrays
        if self.looped:
            many_steps = _jit(_many_steps, 3)
            state, table = many_steps(*shared, state, chunk.rows, span.start, span.stop)
            table = np.asarray(table)[span.start : span.stop]
        else:
            table = []
            for i in span:
                state, values = _jit(_one_step, 3)(*shared, state, chunk.rows[i])
                # Simulated devices can deadlock when the collectives of several steps are queued.
                table.append(jax.block_until_ready(values) if self.mesh else values)
        return state, dict(zip(self.names, np.transpose(jax.device_get(table)), strict=True))

    def _replay(self, state: Any, chunk: Chunk, span: range, done: int) -> NonFiniteError:
        """A step is pure, so going over the steps again finds the state just before the fault."""
        for i in span:
            new_state, metrics = self._advance(state, chunk, range(i, i + 1))
            if fault := _fault(state, new_state, metrics):
                message = (
                    f"{fault} at step {done + i + 1}, and nothing from that step was saved.\n"
                    "To find the cause: diagnose.find_nan(step, error.state, *error.batch)"
                )
                batch = jax.tree.map(lambda a, i=i: np.asarray(a[chunk.rows[i]]), chunk.arrays)
                return NonFiniteError(message, state, batch, done + i + 1)
            state = new_state
        return NonFiniteError(f"a NaN or infinity by step {done + span.stop} did not happen again")


@functools.cache
def _jit(fn: Callable[..., Any], static: int) -> Any:
    """One jitted function for all runs, so that the same step is never compiled twice."""
    return jax.jit(fn, static_argnums=range(static))


def named_metrics(metrics: Any) -> dict[str, Any]:
    """Metrics under flat names. A bare array is the loss."""
    return {name or "loss": value for name, value in leaves_by_path(metrics).items()}


def _call(step: Step, state: Any, batch: Any) -> tuple[Any, dict[str, jax.Array]]:
    result = step(state, *batch)
    metrics = named_metrics(result[1]) if type(result) is tuple and len(result) == 2 else {}
    if "loss" not in metrics:
        raise TypeError('the step must return (state, loss), or (state, {"loss": loss, ...})')
    return result[0], {name: jnp.mean(jnp.asarray(v, float)) for name, v in metrics.items()}


def _one_step(step: Step, mesh: Mesh | None, names: Any, arrays: Any, state: Any, rows: Any) -> Any:
    unchecked = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    batch = jax.tree.map(lambda array: array.at[rows].get(**unchecked), arrays)
    state, metrics = _call(step, state, _constrain(batch, mesh, mesh and mesh.axis_names))
    return _constrain(state, mesh), jnp.stack([metrics[name] for name in names])


def _many_steps(
    step: Step, mesh: Mesh | None, names: Any, arrays: Any, state: Any, rows: Any, *bounds: Any
) -> Any:
    # The bounds are traced, so one program serves every call. That is why a run that resumes
    # anywhere does the very same arithmetic. Nothing is donated: `_replay` needs the old state.
    def body(i: jax.Array, carry: Any) -> Any:
        state, values = _one_step(step, mesh, names, arrays, carry[0], rows[i])
        return state, carry[1].at[i].set(values)

    table = jnp.zeros((len(rows), len(names)))
    return jax.lax.fori_loop(bounds[0], bounds[1], body, (state, table))


def _constrain(tree: Any, mesh: Mesh | None, *axes: Any) -> Any:
    if mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec(*axes)))


def _fault(before: Any, after: Any, metrics: dict[str, np.ndarray]) -> str | None:
    """What is no longer finite. A NaN gradient spoils the state while the loss still looks fine."""
    if not np.isfinite(metrics["loss"]).all():
        return f"the loss is {metrics['loss'][-1]}"
    finite = np.asarray(_finite_leaves(after))
    if finite.all():
        return None
    # A leaf such as "the best loss so far" may have been infinite all along.
    spoiled = np.flatnonzero(np.asarray(_finite_leaves(before)) & ~finite)
    paths = sorted((list(leaves_by_path(after))[i] for i in spoiled), key=len)
    return f"{paths[0]} is not finite" if paths else None


@jax.jit
def _finite_leaves(state: Any) -> jax.Array:
    def finite(leaf: jax.Array) -> Any:
        return not jnp.issubdtype(leaf.dtype, jnp.inexact) or jnp.isfinite(leaf).all()

    return jnp.array([finite(leaf) for leaf in jax.tree.leaves(state)])


def _with_settled_types(state: Any, new_state: Any) -> Any:
    """Give each leaf the type that a step gives it, as a loop's state cannot change type."""
    changed = [
        f"\n  {path}: {before or 'nothing'} became {after or 'nothing'}"
        for path, kind, before, after in differences(*map(leaves_by_path, (state, new_state)))
        if kind != "dtype"
    ]
    if changed or not same_structure(state, new_state):
        raise TypeError("the step must return a state of the same layout" + "".join(changed))

    def settle(leaf: Any, new: Any) -> Any:
        old = jax.typeof(leaf)
        same = (old.dtype, old.weak_type) == (new.dtype, new.weak_type)
        return leaf if same else jnp.asarray(leaf, new.dtype)

    return jax.tree.map(settle, state, new_state)


def _convolves(jaxpr: Jaxpr) -> bool:
    here = any(equation.primitive.name == "conv_general_dilated" for equation in jaxpr.eqns)
    return here or any(map(_convolves, subjaxprs(jaxpr)))


def _automatic(mesh: Mesh | None, batch: Any) -> Mesh | None:
    """The same devices with Auto axes, under which a one-device step needs no change."""
    if mesh is None:
        return None
    size = len(jax.tree.leaves(batch)[0])
    if size % mesh.size:
        raise ValueError(f"a batch of {size} does not divide among the mesh's {mesh.size} devices")
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * mesh.devices.ndim)
