"""Move weights between PyTorch and Flax's Linen, and find where a port goes wrong."""

from helpers.interop._compare import compare_layers
from helpers.interop._convert import from_torch, to_torch
from helpers.interop._download import download_resnet18
from helpers.interop._resnet import ResNet18

__all__ = ["ResNet18", "compare_layers", "download_resnet18", "from_torch", "to_torch"]
