"""Solutions to the exercises of lesson 17."""

import jax
import jax.numpy as jnp
import optax

from helpers import exercises


# 17.a. The size grows with the sum of a kernel's sides, where the kernel grows with their product.
def adapter_size(kernels, rank):
    return sum(rank * (inputs + outputs) for inputs, outputs in kernels)


exercises.check("17.a", adapter_size)


# 17.1. losses[:, i] scores token i + 1, so the positions count from 1. And only a length can tell
# the real end token from the padding.
def answer_loss(logits, tokens, starts, lengths, end):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
    position = jnp.arange(1, tokens.shape[1])
    return losses.mean(where=(position >= starts[:, None]) & (position < lengths[:, None]))


exercises.check("17.1", answer_loss)


# 17.2. tile gives the order 0 1 0 1 0 1, and repeat gives 0 0 0 1 1 1. PyTorch calls the first
# `repeat` and the second `repeat_interleave`, which is how ports come by this fault.
def grouped_attention(q, k, v):
    k, v = (jnp.repeat(array, len(q) // len(k), axis=0) for array in (k, v))
    return jax.nn.softmax(q @ k.mT / q.shape[-1] ** 0.5) @ v


exercises.check("17.2", grouped_attention)


# 17.3. Side by side, the two paths do not meet. Each one's scale goes into its b, and an alpha
# equal to the new rank adds no further scale.
def combine(first, second):
    a = jnp.concatenate([first[0], second[0]], axis=1)
    b = jnp.concatenate([alpha / len(b) * b for _, b, alpha in (first, second)])
    return a, b, len(b)


exercises.check("17.3", combine)
