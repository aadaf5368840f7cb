"""Lesson 6 imitates float16 by rounding. Real float16 must lead to the same conclusions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest


def test_real_float16_underflows_and_overflows_like_the_imitation(lesson_code, digits):
    try:
        jax.jit(lambda x: x.astype(jnp.float16))(np.ones(2, np.float32)).block_until_ready()
    except jax.errors.JaxRuntimeError:
        pytest.skip("XLA cannot compile float16 for this processor")

    lesson = lesson_code("06", "like_float16", "MixedMLP", "cross_entropy")
    model, images, labels = lesson["MixedMLP"], digits.train.inputs[:64], digits.train.labels[:64]
    variables = jax.jit(model().init)(jax.random.key(0), images)

    def gradient_of(model):
        def loss(variables, factor):
            return lesson["cross_entropy"](model.apply(variables, images), labels) * factor

        grad = jax.jit(jax.grad(loss))
        return lambda factor: grad(variables, factor)["params"]["Dense_0"]["kernel"] / factor

    exact = gradient_of(model())(1.0)
    for half in (model(jnp.float16), model(rounding=lesson["like_float16"])):
        gradient = gradient_of(half)
        assert not np.any(gradient(2.0**-20))
        assert np.linalg.norm(gradient(2.0**4) - exact) < 0.1 * np.linalg.norm(exact)
        assert not np.isfinite(gradient(2.0**30)).all()
