"""The code that lesson 10 writes out: training a model with BatchNorm and dropout."""

from typing import Any

import flax.linen as nn
import jax
import optax
from flax.training.train_state import TrainState


class StatefulTrainState(TrainState):
    """A TrainState that also carries BatchNorm's running statistics and a key for dropout.

    `key` never changes: each step derives its own from `key` and `step`.
    """

    batch_stats: Any
    key: jax.Array


def create_stateful_state(
    model: nn.Module, tx: optax.GradientTransformation, inputs: Any, *, seed: int = 0
) -> StatefulTrainState:
    """A new state for a model called as `model(inputs, train=False)`. `inputs` is any batch."""
    init_key, dropout_key = jax.random.split(jax.random.key(seed))
    variables = jax.jit(model.init)(init_key, inputs[:1])
    return StatefulTrainState.create(
        apply_fn=model.apply,
        params=variables["params"],
        tx=tx,
        batch_stats=variables.get("batch_stats", {}),  # a model may have dropout alone
        key=dropout_key,
    )


@jax.jit
def stateful_train_step(
    state: StatefulTrainState, images: jax.Array, labels: jax.Array
) -> tuple[StatefulTrainState, dict[str, jax.Array]]:
    """One update. Returns the new state, and the batch's loss and accuracy in training mode."""
    dropout_key = jax.random.fold_in(state.key, state.step)

    def loss_fn(params: Any) -> tuple[jax.Array, tuple[jax.Array, Any]]:
        variables = {"params": params, "batch_stats": state.batch_stats}
        logits, changed = state.apply_fn(
            variables, images, train=True, mutable=["batch_stats"], rngs={"dropout": dropout_key}
        )
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
        return loss, (logits, changed["batch_stats"])

    (loss, (logits, batch_stats)), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
    metrics = {"loss": loss, "accuracy": (logits.argmax(-1) == labels).mean()}
    return state.apply_gradients(grads=grads, batch_stats=batch_stats), metrics
