"""Run a PyTorch model and its Linen port side by side, and compare them layer by layer."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import flatten_dict

from helpers.extras import require
from helpers.interop._names import check_names, find, torch_layer
from helpers.interop._tensors import to_numpy

_WHOLE_MODEL = "(output)"


class Comparison(NamedTuple):
    """`errors` has each Flax layer that has a partner, in running order, and then "(output)"."""

    first_mismatch: str | None
    errors: dict[str, float]


def compare_layers(
    torch_model: Any,
    torch_inputs: Any,
    model: nn.Module,
    variables: Any,
    inputs: Any,
    *,
    names: Mapping[str, str] | None = None,
    tolerance: float = 1e-4,
    **options: Any,
) -> Comparison:
    """Find the first layer whose outputs differ, given one batch in each model's own layout.

    A layer's error is its largest difference, as a share of its largest output in PyTorch. It is
    infinite for another shape or a NaN. `names` is as for `from_torch`, and `options`, such as
    `train=False`, go to `model.apply`. The PyTorch model runs in evaluation mode.
    """
    if not tolerance >= 0:
        raise ValueError(f"tolerance must be at least 0, got {tolerance}")
    expected = _torch_outputs(torch_model, torch_inputs)
    actual = _flax_outputs(model, variables, inputs, options)
    check_names(names or {}, actual)

    errors = {}
    partners = {layer: find(torch_layer(layer, names or {}), expected) for layer in actual if layer}
    for name, outputs in expected.items():
        for layer in (layer for layer, partner in partners.items() if partner == name):
            errors[layer] = _worst_error(outputs, actual[layer])
    if partners and not errors:
        raise ValueError(
            f"No layer has the same name in both models, so pass names. Flax ran {list(partners)}, "
            f"and PyTorch ran {[name for name in expected if name]}."
        )
    if "" not in expected or "" not in actual:
        raise TypeError("each model must return an array, or a tuple that starts with one")
    errors[_WHOLE_MODEL] = _worst_error(expected[""], actual[""])
    return Comparison(next((n for n, error in errors.items() if error > tolerance), None), errors)


def _torch_outputs(torch_model: Any, inputs: Any) -> dict[str, list[np.ndarray]]:
    """What each module returned at each call, in the order in which they first finished."""
    torch = require("torch", "torch")
    if not isinstance(torch_model, torch.nn.Module) or not isinstance(inputs, torch.Tensor):
        raise TypeError(
            "the first two arguments must be a torch module and a tensor, "
            f"got {type(torch_model).__name__} and {type(inputs).__name__}"
        )
    outputs: dict[str, list[np.ndarray]] = {}

    def record(name: str, module: Any, arguments: Any, output: Any) -> None:
        if (tensor := _main_output(output)) is not None:
            # Copied at once, before an in-place ReLU overwrites it.
            outputs.setdefault(name, []).append(to_numpy(tensor))

    modes = {module: module.training for module in torch_model.modules()}
    hooks = [
        module.register_forward_hook(functools.partial(record, name))
        for name, module in torch_model.named_modules()
    ]
    try:
        with torch.no_grad():
            torch_model.eval()(inputs.clone())
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes.items():
            module.training = training
    return outputs


def _flax_outputs(
    model: nn.Module, variables: Any, inputs: Any, options: Mapping[str, Any]
) -> dict[str, list[Any]]:
    run = functools.partial(
        model.apply, capture_intermediates=True, mutable=["intermediates"], **options
    )
    with jax.default_matmul_precision("highest"):
        _, captured = jax.jit(run)(variables, inputs)
    outputs = {
        "/".join(path[:-1]): [_main_output(output) for output in calls]
        for path, calls in flatten_dict(captured["intermediates"]).items()
        if path[-1] == "__call__"
    }
    return {layer: calls for layer, calls in outputs.items() if calls[0] is not None}


def _main_output(output: Any) -> Any:
    first = output[0] if isinstance(output, tuple | list) and output else output
    return first if hasattr(first, "shape") else None


def _worst_error(expected: list[np.ndarray], actual: list[Any]) -> float:
    if len(expected) != len(actual):
        return math.inf
    return max(map(_error, expected, actual))


def _error(expected: np.ndarray, actual: Any) -> float:
    expected, actual = expected.astype(np.float64), np.asarray(actual).astype(np.float64)
    # A convolution puts channels first and a layer over tokens puts them last. A block of layers
    # does not say which it is, so the better fit counts.
    layouts = [expected, np.moveaxis(expected, 1, -1)] if expected.ndim > 2 else [expected]
    with np.errstate(invalid="ignore"):
        gaps = [np.abs(each - actual).max() for each in layouts if each.shape == actual.shape]
    if not (gaps and np.isfinite(gaps).all()):
        return math.inf
    return float(min(gaps) / (np.abs(expected).max() or 1.0))
