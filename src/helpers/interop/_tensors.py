"""Copy values between torch and NumPy, bit for bit and sharing no memory."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from helpers.extras import require


def to_numpy(value: Any) -> np.ndarray:
    """A new array with the values of a tensor on any device, or of an array."""
    if not hasattr(value, "detach"):
        return np.array(value)
    torch = require("torch", "torch")
    tensor = value.detach().cpu()
    if tensor.dtype == torch.bfloat16:  # .numpy() refuses it, so its bits travel as integers
        return tensor.view(torch.int16).numpy().view(jnp.bfloat16).copy()
    return tensor.numpy().copy()


def to_tensor(array: Any) -> Any:
    """A new contiguous CPU tensor with the values of `array`."""
    torch = require("torch", "torch")
    copy = np.array(array, order="C")
    if copy.dtype == jnp.bfloat16:
        return torch.from_numpy(copy.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(copy)
