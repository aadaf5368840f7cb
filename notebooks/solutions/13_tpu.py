"""Solutions for lesson 13, TPUs."""

import math

import jax
import jax.numpy as jnp

from helpers import exercises


# 13.1. Set the intensity, 2 b w / (itemsize (w + 2 b)), equal to peak / bandwidth and solve for the
# batch b. The inputs and outputs grow with the batch, so the intensity never passes w / itemsize:
# a narrow layer stays limited by memory however large the batch.
def smallest_batch(width, itemsize, peak, bandwidth):
    corner = itemsize * peak / bandwidth
    if width <= corner:
        return None
    return math.ceil(corner * width / (2 * (width - corner)))


exercises.check("13.1", smallest_batch)


# 13.2. There were two faults. The update went to the bfloat16 copy, so cast inside the loss
# function and update the float32 weights. And x was float32, which promoted both products.
def mixed_step(params, x, y, rate):
    def loss_fn(params):
        narrow = jax.tree.map(lambda w: w.astype(jnp.bfloat16), params)
        prediction = jnp.tanh(x.astype(jnp.bfloat16) @ narrow["hidden"]) @ narrow["head"]
        return jnp.mean((prediction.astype(jnp.float32) - y) ** 2)

    grads = jax.grad(loss_fn)(params)
    return jax.tree.map(lambda w, g: w - rate * g, params, grads)


exercises.check("13.2", mixed_step)


# 13.3. The checkpoint was from the middle of an epoch, but the loop began that epoch again. Loop
# over step numbers, and work out the epoch and the position in it from the step.
def train_on_spot(state, step, batches, epochs, bucket):
    state = bucket.get("checkpoint", state)
    epoch_length = len(batches(0))
    for number in range(state["step"], epochs * epoch_length):
        epoch, position = divmod(number, epoch_length)
        state = step(state, batches(epoch)[position])
        if state["step"] % 5 == 0:
            bucket["checkpoint"] = state
    return state


exercises.check("13.3", train_on_spot)
