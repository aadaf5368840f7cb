"""Find the PyTorch name of a Flax layer or leaf."""

from collections.abc import Collection, Iterable, Mapping

_LEAVES = {
    ("params", "kernel"): "weight",
    ("params", "scale"): "weight",
    ("params", "embedding"): "weight",
    ("batch_stats", "mean"): "running_mean",
    ("batch_stats", "var"): "running_var",
}


def layer_of(path: str) -> str:
    """`block/conv` for the leaf `params/block/conv/kernel`."""
    return "/".join(path.split("/")[1:-1])


def torch_layer(layer: str, names: Mapping[str, str]) -> str:
    """`layer` with dots for slashes, and its longest prefix that is in `names` replaced."""
    parts = layer.split("/")
    for length in range(len(parts), -1, -1):
        prefix = "/".join(parts[:length])
        if prefix in names:
            return _dotted([names[prefix], *parts[length:]])
    return _dotted(parts)


def torch_key(path: str, names: Mapping[str, str]) -> str:
    """`block.conv.weight` for the leaf `params/block/conv/kernel`."""
    parts = path.split("/")
    leaf = _LEAVES.get((parts[0], parts[-1]), parts[-1])
    return _dotted([torch_layer(layer_of(path), names), leaf])


def find(name: str, known: Collection[str]) -> str | None:
    """`name` if it is known, or else the one known name that differs only in dots and underscores.

    The first of a list of layers is `layers_0` in Linen and `layers.0` in PyTorch.
    """
    if name in known:
        return name
    alike = [other for other in known if other.replace(".", "_") == name.replace(".", "_")]
    return alike[0] if len(alike) == 1 else None


def check_names(names: Mapping[str, str], layers: Collection[str]) -> None:
    """Refuse an entry of `names` that would rename nothing."""
    unused = [
        prefix
        for prefix in names
        if prefix and not any(f"{layer}/".startswith(f"{prefix}/") for layer in layers)
    ]
    if unused:
        raise ValueError(
            f"names maps Flax layers to PyTorch ones, but the Flax model has no {unused}. "
            f"Its layers are {sorted(set(layers) - {''})}."
        )


def _dotted(parts: Iterable[str]) -> str:
    return ".".join(part for part in parts if part)
