"""The course's digits, and the batches cut from them."""

from helpers.data._batching import batches, epoch_indices
from helpers.data._dataset import Dataset, Splits
from helpers.data._named import chosen, load

__all__ = ["Dataset", "Splits", "batches", "chosen", "epoch_indices", "load"]
