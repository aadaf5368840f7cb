import jax
import jax.numpy as jnp
from jax.lax import all_gather, pmean, psum
from jax.sharding import PartitionSpec as P


def first_axis_or_nothing(shape, count):
    return P("data") if len(shape) > 1 and shape[0] % count == 0 else P()


def mean_of_means(weights, x, y, mask):
    def loss_fn(weights):
        return pmean((mask * (x @ weights - y) ** 2).sum() / mask.sum(), "data")

    return weights - 0.1 * jax.grad(loss_fn)(weights)


def fsdp_with(combine):
    def loss(first, second, x, y):
        hidden = jnp.tanh(x @ all_gather(first, "data", tiled=True))
        predictions = hidden @ all_gather(second, "data", axis=1, tiled=True)
        return combine(jnp.mean((predictions - y) ** 2), "data")

    return loss


WRONG = [
    ("08.1", lambda shape, count: P("data"), "does not divide evenly"),
    ("08.1", first_axis_or_nothing, "though an axis divides"),
    ("08.2", mean_of_means, "unequal numbers of real rows"),
    ("08.2", lambda weights, x, y, mask: weights, "not one device's step"),
    ("08.3", fsdp_with(psum), "4 times too large"),
    ("08.3", fsdp_with(lambda loss, name: loss), "differs from device to device"),
]
