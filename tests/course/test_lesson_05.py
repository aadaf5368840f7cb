"""Lesson 5 remarks on a difference between JAX versions, which no stored output can show."""

import flax.linen as nn
import jax


def test_remat_of_blocks_in_a_python_loop_saves_nothing_on_jax_0_10_alone(lesson_code):
    block, x = lesson_code("05", "Block")["Block"], jax.ShapeDtypeStruct((2048, 64), "float32")

    def temporaries(block):
        class Unrolled(nn.Module):
            @nn.compact
            def __call__(self, x):
                for _ in range(8):
                    x, _ = block()(x, None)
                return (x**2).mean()

        variables = jax.eval_shape(Unrolled().init, jax.random.key(0), x)
        compiled = jax.jit(jax.grad(Unrolled().apply)).lower(variables, x).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    saves = temporaries(nn.remat(block)) < temporaries(block)
    assert saves == (jax.__version_info__ >= (0, 11))
