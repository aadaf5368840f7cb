"""The code that lesson 02 writes out, for later lessons to import."""

from typing import Any

import flax.linen as nn
import jax
import optax
from flax.training.train_state import TrainState

from helpers.data import Dataset


def reference_optimizer(steps: int, learning_rate: float = 1e-3) -> optax.GradientTransformation:
    """Clipping, then Adam at a rate that falls along a cosine to a tenth over `steps` steps."""
    schedule = optax.cosine_decay_schedule(learning_rate, steps, alpha=0.1)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))


def create_state(
    model: nn.Module, tx: optax.GradientTransformation, inputs: Any, *, seed: int = 0
) -> TrainState:
    """A new TrainState for a model that has only parameters. `inputs` is any batch."""
    params = jax.jit(model.init)(jax.random.key(seed), inputs[:1])["params"]
    return TrainState.create(apply_fn=model.apply, params=params, tx=tx)


@jax.jit
def train_step(
    state: TrainState, images: jax.Array, labels: jax.Array
) -> tuple[TrainState, dict[str, jax.Array]]:
    """One update. Returns the new state, and the batch's loss and accuracy before it."""

    def loss_fn(params: Any) -> tuple[jax.Array, jax.Array]:
        logits = state.apply_fn({"params": params}, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), logits

    (loss, logits), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
    metrics = {"loss": loss, "accuracy": (logits.argmax(-1) == labels).mean()}
    return state.apply_gradients(grads=grads), metrics


@jax.jit
def _count_correct(state: TrainState, images: jax.Array, labels: jax.Array) -> jax.Array:
    return (state.apply_fn({"params": state.params}, images).argmax(-1) == labels).sum()


def accuracy(state: TrainState, dataset: Dataset) -> float:
    """The share of `dataset` that the model gets right, computed in one batch."""
    return int(_count_correct(state, dataset.inputs, dataset.labels)) / len(dataset)
