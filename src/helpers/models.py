"""The course's three Linen models. Each returns logits, and exports with a symbolic batch."""

import flax.linen as nn
import jax
import jax.numpy as jnp


class MLP(nn.Module):
    """Lesson 02's model: flatten, one hidden layer, a head."""

    width: int = 128
    classes: int = 10

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = images.reshape(images.shape[0], -1)
        x = nn.relu(nn.Dense(self.width, name="hidden")(x))
        return nn.Dense(self.classes, name="head")(x)


class CNN(nn.Module):
    """Lesson 10's model, for NHWC images: two convolutions with BatchNorm, dropout, a head.

    Give `axis_name` under pmap or shard_map to share the batch statistics between devices.
    """

    classes: int = 10
    dropout: float = 0.2
    axis_name: str | None = None

    @nn.compact
    def __call__(self, images: jax.Array, train: bool = False) -> jax.Array:
        x = images
        for i, channels in enumerate((16, 32), start=1):
            # BatchNorm subtracts the mean, so a bias here would have no effect.
            x = nn.Conv(channels, (3, 3), strides=2, use_bias=False, name=f"conv{i}")(x)
            x = nn.BatchNorm(
                use_running_average=not train, momentum=0.9, axis_name=self.axis_name, name=f"bn{i}"
            )(x)
            x = nn.relu(x)
        x = nn.Dropout(self.dropout, deterministic=not train)(x.reshape(x.shape[0], -1))
        return nn.Dense(self.classes, name="head")(x)


class Block(nn.Module):
    """One transformer layer: causal self-attention, then an MLP, each added to its input."""

    heads: int = 4

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        attention = nn.MultiHeadDotProductAttention(self.heads, use_bias=False, name="attention")
        x = x + attention(nn.LayerNorm(name="norm1")(x), mask=nn.make_causal_mask(x[..., 0]))
        wide = nn.gelu(nn.Dense(4 * width, name="up")(nn.LayerNorm(name="norm2")(x)))
        return x + nn.Dense(width, name="down")(wide)


class Transformer(nn.Module):
    """A small decoder: tokens (batch, length) to next-token logits (batch, length, vocabulary).

    To export it with a symbolic length, constrain that length to be at most `max_length`.
    """

    vocabulary: int = 64
    width: int = 64
    layers: int = 2
    heads: int = 4
    max_length: int = 128

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        length = tokens.shape[-1]
        if length > self.max_length:
            raise ValueError(f"got sequences of {length} tokens; max_length is {self.max_length}")
        x = nn.Embed(self.vocabulary, self.width, name="tokens")(tokens)
        x = x + nn.Embed(self.max_length, self.width, name="positions")(jnp.arange(length))
        for i in range(self.layers):
            x = Block(self.heads, name=f"block{i}")(x)
        return nn.Dense(self.vocabulary, name="head")(nn.LayerNorm(name="norm")(x))
