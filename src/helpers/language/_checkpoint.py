"""What a Hugging Face checkpoint calls things, and which of its configs this decoder implements."""

from collections.abc import Mapping
from typing import Any

from helpers.language._config import Config, RopeScaling

# A Block's layers, under their names inside "model.layers.N".
LINEAR = {
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "out": "self_attn.o_proj",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
_NORMS = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
_OUTSIDE = {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}

_FAMILIES = ("llama", "mistral", "qwen2")
# Any other value of these would change the arithmetic.
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "use_sliding_window": False,
    "partial_rotary_factor": 1.0,
    "quantization_config": None,
}


def tensor_name(path: tuple[Any, ...]) -> str:
    """The checkpoint's name for the weight at `path` in a Decoder."""
    kind = "bias" if path[-1] == "bias" else "weight"
    if path[0] != "blocks":
        return f"{_OUTSIDE[path[0]]}.{kind}"
    return f"model.layers.{path[1]}.{(LINEAR | _NORMS)[path[2]]}.{kind}"


def config_from(stored: Mapping[str, Any], dtype: Any) -> Config:
    """The Config for a config.json. A missing key means what it means to transformers."""
    family = stored.get("model_type")
    if family not in _FAMILIES:
        raise _refusal("model_type", family, ", ".join(_FAMILIES))
    rope = stored.get("rope_scaling") or stored.get("rope_parameters") or {}
    stored = {**stored, **rope}  # transformers 5 moved rope_theta in there
    for name, value in _FIXED.items():
        if stored.get(name) not in (None, value):
            raise _refusal(name, stored[name], repr(value))
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type not in ("default", "llama3"):
        raise _refusal("rope_type", rope_type, "default, llama3")
    try:
        scaled = rope_type == "llama3"
        return Config(
            vocabulary=stored["vocab_size"],
            width=stored["hidden_size"],
            layers=stored["num_hidden_layers"],
            heads=stored["num_attention_heads"],
            kv_heads=stored.get("num_key_value_heads") or 0,
            head_size=stored.get("head_dim") or 0,
            mlp_width=stored["intermediate_size"],
            window=stored.get("sliding_window", 4096) if family == "mistral" else None,
            rope_theta=float(stored.get("rope_theta", 10_000)),
            rope_scaling=RopeScaling(*(rope[n] for n in RopeScaling._fields)) if scaled else None,
            epsilon=stored.get("rms_norm_eps", 1e-6),
            tied=stored.get("tie_word_embeddings", False),
            qkv_bias=family == "qwen2",
            dtype=dtype,
        )
    except KeyError as missing:
        raise ValueError(f"config.json has no {missing}") from None


def _refusal(name: str, value: Any, implemented: str) -> ValueError:
    return ValueError(
        f"config.json has {name}={value!r}, which this decoder does not implement. "
        f"It implements: {implemented}."
    )
