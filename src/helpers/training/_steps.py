"""Run a chunk of steps in one call to the device, and find the step that went wrong."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, subjaxprs
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from helpers._trees import differences, leaves_by_path
from helpers.training._feed import Chunk, Feed, aligned_empty

Step = Callable[..., tuple[Any, Any]]


class NonFiniteError(FloatingPointError):
    """Training met a NaN or an infinity. `step(error.state, *error.batch)` makes it again."""

    def __init__(self, message: str, state: Any = None, batch: Any = (), step: int = 0) -> None:
        super().__init__(message)
        self.state, self.batch, self.step = state, batch, step


class Runner:
    """Holds what every chunk of one run shares: the step, the mesh and the data on the device."""

    def __init__(self, step: Step, state: Any, feed: Feed, mesh: Mesh | None) -> None:
        self.step, self.mesh = step, _automatic(mesh, feed.first)
        traced = _trace.trace(step, state, feed.first)
        new_state, metrics = traced.out_info
        self.names = list(metrics)
        self.start = self.place(_with_settled_types(state, new_state))
        self.on_cpu = (mesh.devices.flat[0] if mesh else jax.devices()[0]).platform == "cpu"
        # On a CPU, XLA runs a convolution's gradient several times slower inside a loop.
        self.looped = not (self.on_cpu and _convolves(traced.jaxpr.jaxpr))
        self.resident = None if feed.streamed else self.place(self._aligned(feed.arrays))

    def place(self, tree: Any, *axes: Any) -> Any:
        return jax.device_put(tree, self.mesh and NamedSharding(self.mesh, PartitionSpec(*axes)))

    def _aligned(self, arrays: Any) -> Any:
        def copy(array: Any) -> Any:
            if not (self.on_cpu and isinstance(array, np.ndarray)):
                return array
            aligned = aligned_empty(array.shape, array.dtype)
            aligned[...] = array
            return aligned

        return jax.tree.map(copy, arrays)

    def run(self, state: Any, chunk: Chunk, done: int) -> tuple[Any, dict[str, np.ndarray]]:
        """The state after the chunk, and each step's metrics. `done` steps came before it."""
        arrays = self.resident or self.place(chunk.arrays, None, self.mesh and self.mesh.axis_names)
        chunk = chunk._replace(arrays=arrays, rows=chunk.rows.astype(np.int32))
        new_state, table = self._advance(state, chunk, 0, chunk.count)
        metrics = dict(zip(self.names, table.T, strict=True))
        if not np.isfinite(metrics["loss"]).all() or _spoiled(state, new_state):
            raise self._replay(state, chunk, done)
        return new_state, metrics

    def _advance(self, state: Any, chunk: Chunk, start: int, stop: int) -> tuple[Any, np.ndarray]:
        shared = self.step, self.mesh, chunk.arrays
        if self.looped:
            state, table = _many_steps(*shared, state, chunk.rows, start, stop, len(self.names))
            return state, np.asarray(table)[start:stop]
        rows = []
        for i in range(start, stop):
            state, values = _one_step(*shared, state, chunk.rows[i])
            # Simulated devices can deadlock when the collectives of several steps are queued.
            rows.append(values.block_until_ready() if self.mesh else values)
        return state, np.array(jax.device_get(rows))

    def _replay(self, state: Any, chunk: Chunk, done: int) -> NonFiniteError:
        """A step is pure, so going over the chunk again finds the state just before the fault."""
        for i in range(chunk.count):
            new_state, table = self._advance(state, chunk, i, i + 1)
            loss, spoiled = table[0, self.names.index("loss")], _spoiled(state, new_state)
            if not np.isfinite(loss) or spoiled:
                break
            state = new_state
        else:
            return NonFiniteError(f"a NaN or infinity after step {done} did not happen again")
        fault = f"{spoiled[0]} is not finite" if np.isfinite(loss) else f"the loss is {loss}"
        return NonFiniteError(
            f"{fault} at step {done + i + 1}, and nothing from that step was saved.\n"
            "To find the cause: diagnose.find_nan(step, error.state, *error.batch)",
            *jax.device_get((state, chunk.batch(i))) if self.mesh else (state, chunk.batch(i)),
            step=done + i + 1,
        )


def named_metrics(metrics: Any) -> dict[str, Any]:
    """Metrics under flat names. A bare array is the loss."""
    return {name or "loss": value for name, value in sorted(leaves_by_path(metrics).items())}


def _call(step: Step, state: Any, batch: Any) -> tuple[Any, dict[str, jax.Array]]:
    result = step(state, *batch)
    metrics = named_metrics(result[1]) if type(result) is tuple and len(result) == 2 else {}
    if "loss" not in metrics:
        raise TypeError('the step must return (state, loss), or (state, {"loss": loss, ...})')
    return result[0], {name: jnp.mean(jnp.asarray(v, float)) for name, v in metrics.items()}


_trace = jax.jit(_call, static_argnums=0)


def _step_on_rows(step: Step, mesh: Mesh | None, arrays: Any, state: Any, rows: Any) -> Any:
    batch = jax.tree.map(lambda array: array[rows], arrays)
    state, metrics = _call(step, state, _constrain(batch, mesh, mesh and mesh.axis_names))
    return _constrain(state, mesh), jnp.stack(list(metrics.values()))


def _constrain(tree: Any, mesh: Mesh | None, *axes: Any) -> Any:
    if mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec(*axes)))


_one_step = jax.jit(_step_on_rows, static_argnums=(0, 1))


@functools.partial(jax.jit, static_argnums=(0, 1, 7))
def _many_steps(
    step: Step,
    mesh: Mesh | None,
    arrays: Any,
    state: Any,
    rows: Any,
    start: Any,
    stop: Any,
    width: int,
) -> Any:
    # The bounds are traced, so one program serves every chunk. That is why a run that resumes
    # anywhere does the very same arithmetic. Nothing is donated: `_replay` needs the old state.
    def body(i: jax.Array, carry: Any) -> Any:
        state, values = _step_on_rows(step, mesh, arrays, carry[0], rows[i])
        return state, carry[1].at[i].set(values)

    return jax.lax.fori_loop(start, stop, body, (state, jnp.zeros((len(rows), width))))


@jax.jit
def _finite_leaves(leaves: list[jax.Array]) -> jax.Array:
    inexact = [jnp.issubdtype(leaf.dtype, jnp.inexact) for leaf in leaves]
    return jnp.array([not i or jnp.isfinite(a).all() for a, i in zip(leaves, inexact, strict=True)])


def _spoiled(before: Any, after: Any) -> list[str]:
    """Leaves that stopped being finite. A NaN gradient does this while the loss looks fine."""
    finite = np.asarray(_finite_leaves(jax.tree.leaves(after)))
    if finite.all():
        return []
    was_finite = np.asarray(
        _finite_leaves(jax.tree.leaves(before))
    )  # a "best so far" starts at inf
    return [path for i, path in enumerate(leaves_by_path(after)) if was_finite[i] and not finite[i]]


def _with_settled_types(state: Any, new_state: Any) -> Any:
    """Give each leaf the type that a step gives it, as a loop's state cannot change type."""
    found = differences(leaves_by_path(state), leaves_by_path(new_state))
    changed = [
        f"\n  {d.path}: {d.saved or 'nothing'} became {d.wanted or 'nothing'}"
        for d in found
        if d.kind != "dtype"
    ]
    if changed or jax.tree.structure(state) != jax.tree.structure(new_state):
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
