import functools

import flax.linen as nn
import numpy as np


def reshaped(kernel):
    height, width, inputs, outputs = kernel.shape
    return kernel.reshape(outputs, inputs, height, width)


class HalfMended(nn.Module):
    epsilon: float = 1e-6
    last: str = "head"

    @nn.compact
    def __call__(self, images):
        x = nn.Conv(8, (3, 3), strides=2, padding=1, name="conv")(images)
        x = nn.LayerNorm(epsilon=self.epsilon, name="norm")(x.mean(axis=(1, 2)))
        return nn.Dense(4, name=self.last)(nn.gelu(x))


def attention(state, heads, order=("query", "key", "value"), axes=(1, 0)):
    """`out` is never transposed."""
    width = len(state["out_proj.bias"])
    weights, biases = np.split(state["in_proj_weight"], 3), np.split(state["in_proj_bias"], 3)
    params = {
        name: {"kernel": w.transpose(axes).reshape(width, heads, -1), "bias": b.reshape(heads, -1)}
        for name, w, b in zip(order, weights, biases, strict=True)
    }
    kernel = state["out_proj.weight"].reshape(heads, -1, width)
    return {**params, "out": {"kernel": kernel, "bias": state["out_proj.bias"]}}


WRONG = [
    ("11.1", lambda kernel: kernel.T, "height and width are swapped"),
    ("11.1", lambda kernel: kernel.transpose(2, 3, 1, 0), "not its own inverse"),
    ("11.1", reshaped, "A reshape does not move them"),
    ("11.2", HalfMended(), "`conv` agrees and `norm` does not"),
    ("11.2", HalfMended(epsilon=1e-5), "`norm` agrees and `head` does not"),
    ("11.2", HalfMended(last="fc"), "Keep the layers' names"),
    ("11.3", lambda state, heads: state, "does not find it"),
    ("11.3", lambda state, heads: attention(state, 1), "With 3 heads and width 12"),
    ("11.3", functools.partial(attention, axes=(0, 1)), "Which axis is its input?"),
    ("11.3", functools.partial(attention, order=("key", "query", "value")), "In which order"),
    ("11.3", attention, "look at `out`"),
]
