"""Solutions to the exercises of lesson 8."""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from helpers import exercises


# 8.1. Any axis that divides saves the same number of bytes, so the first will do. An array with
# no such axis has to stay whole, or be padded.
def spec_for(shape, count):
    dividing = [axis for axis, size in enumerate(shape) if size % count == 0]
    if len(shape) < 2 or not dividing:
        return P()
    return P(*[None] * dividing[0], "data")


exercises.check("08.1", spec_for)


# 8.2. The weights are shared, so grad already adds up the devices' contributions, and a pmean
# after it changes nothing. Make the loss itself that of the whole batch: add the errors and the
# counts across the devices, and divide once.
def ported_step(weights, x, y, mask):
    def loss_fn(weights):
        total = jax.lax.psum((mask * (x @ weights - y) ** 2).sum(), "data")
        return total / jax.lax.psum(mask.sum(), "data")

    return weights - 0.1 * jax.grad(loss_fn)(weights)


exercises.check("08.2", ported_step)


# 8.3. Gather each matrix along the axis it was cut on; tiled=True joins the pieces where the
# default would stack them. The backward pass needs no code: the gradient of an all-gather is a
# reduce-scatter, which leaves each device with the summed gradient of its own piece.
def fsdp_loss(first, second, x, y):
    hidden = jnp.tanh(x @ jax.lax.all_gather(first, "data", axis=0, tiled=True))
    predictions = hidden @ jax.lax.all_gather(second, "data", axis=1, tiled=True)
    return jax.lax.pmean(jnp.mean((predictions - y) ** 2), "data")


exercises.check("08.3", fsdp_loss)
