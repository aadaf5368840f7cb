"""A Llama-style decoder: RMSNorm, RoPE, grouped-query attention and a gated MLP.

Shapes are written with b for the batch, t for the tokens that ask, s for the tokens that are seen,
and d for the size of a head.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from helpers.language._config import Config

# Each block starts by adding little, and the head by giving every token about the same probability.
_SMALL = nnx.initializers.normal(0.02)


class Cache(NamedTuple):
    """The keys and values of the tokens so far, in arrays that have room for those to come."""

    layers: list[Any]  # for each, its keys and its values, (b, kv_heads, s, d)
    real: jax.Array  # (b, s): False for padding, and for the slots that are still empty
    length: jax.Array  # the number of slots in use


def rope(x: jax.Array, angles: jax.Array) -> jax.Array:
    """Turn each pair (i, i + d/2) of `x`, which is (b, heads, t, d), by `angles`, (t, d/2)."""
    cos, sin, pairs = jnp.cos(angles), jnp.sin(angles), x.reshape(*x.shape[:-1], 2, -1)
    # Broadcasts alone, which a CPU fuses better than a flip or a concatenation of the halves.
    first, second = pairs[..., :1, :], pairs[..., 1:, :]
    turned = first * jnp.stack([cos, sin], axis=1) + second * jnp.stack([-sin, cos], axis=1)
    return turned.reshape(x.shape).astype(x.dtype)


def attention(q: jax.Array, k: jax.Array, v: jax.Array, allowed: jax.Array) -> jax.Array:
    """`q` is (b, heads, t, d), `k` and `v` are (b, kv_heads, s, d), and `allowed` is (b, t, s)."""
    batch, heads, length, size = q.shape
    # Neighbouring heads share a key and a value: they are taken as further rows of one head.
    grouped = batch, k.shape[1], heads // k.shape[1] * length, -1
    scores = (q.reshape(grouped) @ k.mT).reshape(batch, heads, length, -1) / size**0.5
    # Not minus infinity: padding may be allowed to see nothing, and would then give NaN.
    weights = jax.nn.softmax(jnp.where(allowed[:, None], scores.astype(jnp.float32), -1e30))
    return (weights.astype(v.dtype).reshape(grouped) @ v).reshape(q.shape)


class Block(nnx.Module):
    """One layer: attention, then an MLP, each added to its input."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        def linear(inputs: int, outputs: int, bias: bool = False) -> nnx.Linear:
            return nnx.Linear(
                inputs, outputs, use_bias=bias, kernel_init=_SMALL, dtype=config.dtype, rngs=rngs
            )

        width, size = config.width, config.head_size
        self.attention_norm = _norm(config, rngs)
        self.query = linear(width, config.heads * size, config.qkv_bias)
        self.key = linear(width, config.kv_heads * size, config.qkv_bias)
        self.value = linear(width, config.kv_heads * size, config.qkv_bias)
        self.out = linear(config.heads * size, width)
        self.mlp_norm = _norm(config, rngs)
        self.gate = linear(width, config.mlp_width)
        self.up = linear(width, config.mlp_width)
        self.down = linear(config.mlp_width, width)

    @jax.jit  # so that a deep model is traced, and outside jit compiled, for one layer only
    def __call__(self, x: jax.Array, *context: Any) -> tuple[jax.Array, Any]:
        attended, stored = self.attend(x, *context)
        x = x + attended
        return x + self.mlp(x), stored

    def attend(
        self, x: jax.Array, angles: jax.Array, allowed: jax.Array, stored: Any, start: Any
    ) -> tuple[jax.Array, Any]:
        """`x` is (b * t, width). New keys and values go into `stored`, if any, from `start` on."""
        normed, heads = self.attention_norm(x), (*allowed.shape[:2], -1, 2 * angles.shape[1])
        layers = self.query, self.key, self.value
        q, k, v = (layer(normed).reshape(heads).swapaxes(1, 2) for layer in layers)
        q, k = rope(q, angles), rope(k, angles)
        if stored is not None:
            k = jax.lax.dynamic_update_slice_in_dim(stored[0], k, start, axis=2)
            v = jax.lax.dynamic_update_slice_in_dim(stored[1], v, start, axis=2)
            stored = k, v
        return self.out(attention(q, k, v, allowed).swapaxes(1, 2).reshape(x.shape[0], -1)), stored

    def mlp(self, x: jax.Array) -> jax.Array:
        normed = self.mlp_norm(x)
        return self.down(nnx.silu(self.gate(normed)) * self.up(normed))


class Decoder(nnx.Module):
    """From tokens, (batch, length), to the logits of each one's successor, in float32."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embed = _table(config, rngs)
        self.blocks = nnx.List([Block(config, rngs) for _ in range(config.layers)])
        self.norm = _norm(config, rngs)
        self.head = nnx.data(None if config.tied else _table(config, rngs))

    def __call__(self, tokens: jax.Array, real: jax.Array | None = None) -> jax.Array:
        """`real` is False at padding. It can be left out where the padding is on the right."""
        return self.logits(self.features(tokens, real)[0])

    def features(
        self, tokens: jax.Array, real: jax.Array | None = None, cache: Cache | None = None
    ) -> tuple[jax.Array, Any]:
        """What the head reads, (b, t, width), and `cache` with these tokens added to it."""
        config, (batch, length) = self.config, tokens.shape
        real = jnp.ones(tokens.shape, bool) if real is None else jnp.asarray(real, bool)
        start: Any = 0
        layers: list[Any] = [None] * len(self.blocks)
        if cache is not None:
            start, layers = cache.length, list(cache.layers)
            real = jax.lax.dynamic_update_slice_in_dim(cache.real, real, start, axis=1)
        angles, allowed = _geometry(start + jnp.arange(length), real, config)

        # One row a token: on a CPU, products of plain matrices are the quickest.
        x = self.embed(tokens).reshape(batch * length, config.width)
        for number, block in enumerate(self.blocks):
            x, layers[number] = block(x, angles, allowed, layers[number], start)
        features = self.norm(x).reshape(batch, length, config.width)
        return features, cache and Cache(layers, real, start + length)

    def logits(self, features: jax.Array) -> jax.Array:
        table = (self.embed if self.head is None else self.head).embedding[...]
        rows, table = features.reshape(-1, table.shape[1]), table.astype(features.dtype)
        # The same product. For one row, the first form is three times as quick on a CPU.
        logits = table @ rows[0] if rows.shape[0] == 1 else jnp.inner(rows, table)
        return logits.reshape(*features.shape[:-1], -1).astype(jnp.float32)

    def empty_cache(self, batch: int, slots: int) -> Cache:
        config = self.config
        empty = jnp.zeros((batch, config.kv_heads, slots, config.head_size), config.dtype)
        return Cache(
            [(empty, empty)] * config.layers, jnp.zeros((batch, slots), bool), jnp.int32(0)
        )


@jax.jit(static_argnames="config")
def _geometry(positions: jax.Array, real: jax.Array, config: Config) -> tuple[jax.Array, jax.Array]:
    """RoPE's angles at `positions`, and which tokens each of them may see."""
    distance = positions[:, None] - jnp.arange(real.shape[1])
    near = (distance >= 0) & (distance < (config.window or real.shape[1]))
    return positions[:, None] * config.frequencies, real[:, None] & near


def _norm(config: Config, rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(config.width, epsilon=config.epsilon, dtype=config.dtype, rngs=rngs)


def _table(config: Config, rngs: nnx.Rngs) -> nnx.Embed:
    sizes = config.vocabulary, config.width
    return nnx.Embed(*sizes, embedding_init=_SMALL, dtype=config.dtype, rngs=rngs)
