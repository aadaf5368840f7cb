"""Make this process multiply as a TPU does by default: float32 operands rounded to bfloat16.

A product that asks for a precision, as all do under `jax.default_matmul_precision("highest")`,
is left alone. So is one with an axis of 2,048 or more: lessons 5 and 13 use those to count a CPU's
bytes and FLOPs, which the rounding would add to. `make test-bfloat16` runs this file at the start
of each lesson's kernel.
"""

from typing import Any


def _round_operands_of_products() -> None:
    # Imported here, to leave no name behind for a lesson to lean on.
    import jax
    from jax.extend.core import primitives

    def rounding(bind: Any) -> Any:
        def bind_rounded(*operands: Any, **params: Any) -> Any:
            default = (None, (jax.lax.Precision.DEFAULT,) * 2)
            lengths = (length for x in operands for length in (1, *jax.typeof(x).shape))
            longest = max(length for length in lengths if isinstance(length, int))  # not symbolic
            if params["precision"] in default and longest < 2048:
                operands = tuple(
                    jax.lax.reduce_precision(x, 8, 7) if jax.typeof(x).dtype == "float32" else x
                    for x in operands
                )
            return bind(*operands, **params)

        # As JAX's own code, or the diagnostics would blame this line for every product.
        bind_rounded.__code__ = bind_rounded.__code__.replace(co_filename=jax.__file__)
        return bind_rounded

    for product in (primitives.dot_general_p, primitives.conv_general_dilated_p):
        product.bind = rounding(product.bind)


_round_operands_of_products()
