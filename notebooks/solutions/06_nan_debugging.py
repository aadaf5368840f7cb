"""Solutions to the exercises of lesson 6."""

import jax
import jax.numpy as jnp

from helpers import exercises


# 6.1. The discarded branch is differentiated too, so the logarithm must never see a zero. Give it
# a 1 there: log(1) is 0, which makes the outer where unnecessary. An epsilon would also be finite,
# but would change the gradient of every probability smaller than itself.
def entropy(p):
    return -(p * jnp.log(jnp.where(p > 0, p, 1.0))).sum()


exercises.check("06.1", entropy)


def all_finite(tree):
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


# 6.2. There were three faults. The loss shows a bad gradient one step late, so look at the new
# state as well. isnan lets infinity through. And the state was overwritten before the test, so
# the one that could replay the step was gone.
def watchdog(step, state, batches):
    for number, batch in enumerate(batches):
        new_state, loss = step(state, batch)
        if not all_finite((new_state, loss)):
            return number, state
        state = new_state
    return None


exercises.check("06.2", watchdog)


# 6.3. Scale inside the differentiated function, so that the backward pass carries large values,
# and unscale the float32 gradients. Under jit, `finite` is a tracer: choose with where, not if.
# Multiplying the update by `finite` would not do, because 0 * inf is NaN.
def dynamic_step(loss_fn, params, scale, learning_rate):
    grads = jax.grad(lambda params: loss_fn(params) * scale)(params)
    finite = all_finite(grads)

    def update(param, grad):
        return jnp.where(finite, param - learning_rate * (grad / scale), param)

    return jax.tree.map(update, params, grads), jnp.where(finite, scale, scale / 2)


exercises.check("06.3", dynamic_step)
