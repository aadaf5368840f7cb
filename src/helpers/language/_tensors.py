"""Read safetensors files one tensor at a time."""

from collections.abc import Iterable
from pathlib import Path

import jax  # noqa: F401  It teaches NumPy the name "bfloat16", which safetensors asks for.
import numpy as np
from safetensors import SafetensorError, safe_open

from helpers.language._files import existing


class Tensors:
    """The tensors of some files by name. It remembers which have not been read."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.unread: dict[str, Path] = {}
        for file in files:
            self._folder = file.parent
            try:
                with safe_open(existing(file), "numpy") as opened:
                    self.unread |= dict.fromkeys(opened.keys(), file)
            except SafetensorError as error:
                raise ValueError(
                    f"{file} is not a whole safetensors file ({error}). Download it again."
                ) from None

    def take(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in self.unread:
            raise ValueError(f"{self._folder} has no tensor {name}, which its config calls for")
        # Opened each time, so that the pages of a large file do not all stay in memory.
        with safe_open(self.unread.pop(name), "numpy") as opened:
            tensor = opened.get_tensor(name)
        if tensor.shape != shape:
            raise ValueError(f"{name} has the shape {tensor.shape}, where {shape} is needed")
        return tensor

    def require_all_read(self) -> None:
        if self.unread:
            raise ValueError(
                f"{self._folder} holds {len(self.unread)} tensors that this decoder has no place "
                f"for, such as {min(self.unread)}"
            )
