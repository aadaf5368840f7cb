"""Everything the diagnostics do differently from one JAX version to the next."""

from collections.abc import Sequence
from typing import Any

import jax


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants. Before JAX 0.12 a separate class held the two together."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def compile_for_memory(lowered: jax.stages.Lowered) -> tuple[jax.stages.Compiled, bool]:
    """Compile so that every buffer is counted, and say whether that could be arranged.

    The CPU hands chains of operations to a library, whose buffers XLA does not report.
    """
    if jax.default_backend() != "cpu":
        return lowered.compile(), True
    try:
        return lowered.compile({"xla_cpu_experimental_ynn_fusion_type": ""}), True
    except jax.errors.JaxRuntimeError:  # an experimental option, which a later XLA may drop
        return lowered.compile(), False
