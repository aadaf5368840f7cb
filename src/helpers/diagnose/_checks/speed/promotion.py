"""Products that run in float32 although the model was given half precision."""

import re
from collections import Counter
from collections.abc import Iterator

import jax.numpy as jnp

from helpers.diagnose._engine.flops import PRODUCTS, flops_of
from helpers.diagnose._engine.graph import Graph, Op, Term
from helpers.diagnose._engine.study import Study
from helpers.diagnose._report import Finding, Remark

_WORTH_SAYING = 0.1  # of the forward pass's FLOPs
_FIX = (
    "Something on that line is float32, and promotes the rest. Give Flax layers and norms "
    "dtype=jnp.bfloat16, and cast tables, masks and inputs to it."
)


def float32_products(study: Study) -> Iterator[Remark]:
    ops = [op for op in Graph(study.trace.jaxpr).ops if op.phase != "backward"]
    products = [op for op in ops if op.name in PRODUCTS and not op.site.is_recomputed()]
    promoters = _promoters(ops)
    is_half = [all(map(_is_half, op.inputs)) for op in products]
    wasted: Counter[Op] = Counter()
    # After half-precision layers, a head in float32 is a common choice.
    for op, half in list(zip(products, is_half, strict=True))[: -1 if any(is_half) else None]:
        if not half and (promoter := promoters.get(op.result)) and not _is_asked_for(promoter):
            wasted[promoter] += flops_of(op.site)
    if not wasted:
        return
    share = wasted.total() / max(1, sum(flops_of(op.site) for op in products))
    if share >= _WORTH_SAYING:
        first = min(wasted, key=lambda op: op.number)
        half = next(term.aval.dtype for term in first.inputs if _is_half(term))
        message = (
            f"{half} becomes float32 here, and {share:.0%} of the forward pass's products then "
            "run in float32."
        )
        yield Finding("float32-products", first.where(), message, _FIX)


def _promoters(ops: list[Op]) -> dict[Term, Op]:
    """For each float32 value that comes from half precision, the operation that widened it."""
    found: dict[Term, Op] = {}
    for op in ops:
        earlier = [found[term] for term in op.inputs if term in found]
        own = [op] if any(_is_half(term) and term.size > 1 for term in op.inputs) else []
        # What meets a value that was widened on purpose is widened on purpose too.
        if causes := earlier or own:
            cause = min(causes, key=lambda op: (not _is_asked_for(op), op.number))
            found |= {term: cause for term in op.outputs if term.is_a(jnp.float32)}
    return found


def _is_half(term: Term) -> bool:
    return term.is_a(jnp.bfloat16) or term.is_a(jnp.float16)


def _is_asked_for(op: Op) -> bool:
    code = op.where().partition("#")[0]
    return (
        bool(re.search(r"(astype\(|float32\(|(dtype|element_type)=)", code)) and "float32" in code
    )
