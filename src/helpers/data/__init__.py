"""The course's digits, your own data, and the batches cut from them."""

from helpers.data._arrays import from_arrays
from helpers.data._batching import batches, epoch_indices
from helpers.data._dataset import Dataset, Splits
from helpers.data._folder import from_image_folder
from helpers.data._named import chosen, load

__all__ = [
    "Dataset",
    "Splits",
    "batches",
    "chosen",
    "epoch_indices",
    "from_arrays",
    "from_image_folder",
    "load",
]
