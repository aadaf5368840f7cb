"""Small decoders, and the folders that a learner would have for them."""

import json

import jax
import numpy as np
import safetensors.numpy
from flax import nnx

from helpers import language

SMOL, REVISION = "HuggingFaceTB/SmolLM2-135M", "93efa2f097d58c2a74874c7e644dbc9b0cee75a2"
SIZES = {
    "vocab_size": 50,
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 40,
}
TOKENS = np.random.default_rng(0).integers(0, 50, (2, 12), np.int32)

logits_of = jax.jit(lambda model, *inputs: model(*inputs))


def randomised(model, only=nnx.Param, seed=0):
    """Large weights, so that every token matters to what follows, and no scale stays at 1."""
    rng = np.random.default_rng(seed)

    def draw(weights):
        return jax.device_put(np.float32(rng.normal(weights.ndim == 1, 0.4, weights.shape)))

    nnx.update(model, jax.tree.map(draw, nnx.state(model, only)))
    return model


def decoder(**settings):
    sizes = {"vocabulary": 50, "width": 24, "layers": 2, "kv_heads": 2, "tied": False}
    config = language.Config(**sizes | settings)
    return randomised(nnx.eval_shape(lambda: language.Decoder(config, nnx.Rngs(0))))


def write_checkpoint(folder, without=(), more=None, **settings):
    shapes = {"model.embed_tokens": (50, 24), "model.norm": (24,), "lm_head": (50, 24)}
    block = {"input_layernorm": (24,), "post_attention_layernorm": (24,), "mlp.down_proj": (24, 40)}
    block |= {f"self_attn.{n}_proj": (12 if n in "kv" else 24, 24) for n in "qkvo"}
    block |= {"mlp.gate_proj": (40, 24), "mlp.up_proj": (40, 24)}
    shapes |= {f"model.layers.{n}.{name}": shape for n in (0, 1) for name, shape in block.items()}
    tensors = {f"{n}.weight": np.ones(s, np.float32) for n, s in shapes.items() if n not in without}
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(tensors | (more or {}), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **SIZES, **settings}))
    return folder
