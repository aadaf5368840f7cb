"""Solutions to the exercises of lesson 14."""

import jax
import jax.numpy as jnp
import numpy as np

from helpers import exercises


# 14.1. The prediction is a column and y is flat. Subtracting them as they are would broadcast to
# a square, whose mean looks like a plausible loss. Leave the averaging to `evaluate`, which knows
# which rows are padding.
def eval_step(state, x, y):
    miss = (x @ state["w"])[:, 0] - y
    return {"loss": miss**2, "error": jnp.abs(miss)}


exercises.check("14.1", eval_step)


# 14.2. The test set stands in for patients the model has never met, so draw patients, and let
# each take all their scans along. np.unique sorts, so the draw depends on the seed alone; the
# order of a set of strings changes from one Python process to the next.
def hold_out(patients, share, seed):
    everyone = np.random.default_rng(seed).permutation(np.unique(patients))
    return np.isin(patients, everyone[: round(share * len(everyone))])


exercises.check("14.2", hold_out)


# 14.3. NumPy drew the noise once, during tracing, and it became a constant of the program; each
# restart drew another constant. A key in the state mends both faults: it moves on with every
# step, and the checkpoint saves it.
def make_run():
    def step(state, x, y):
        key, noise_key = jax.random.split(state["key"])
        noisy = x + 0.1 * jax.random.normal(noise_key, x.shape)
        loss, grad = jax.value_and_grad(lambda w: jnp.mean((noisy @ w - y) ** 2))(state["w"])
        return {"w": state["w"] - 0.1 * grad, "key": key}, loss

    return step, {"w": jnp.zeros(4), "key": jax.random.key(0)}


exercises.check("14.3", make_run)
