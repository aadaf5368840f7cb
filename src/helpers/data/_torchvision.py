"""MNIST and Fashion-MNIST through torchvision, which neither times out nor checks its files."""

import hashlib
import http.client
import io
import socket
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np

from helpers.extras import require

SETS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST"}
_STALL_SECONDS = 15.0

# MD5 of each file once unpacked. torchvision checks the archives only, and only as it fetches them.
_CHECKSUMS = {
    "mnist": {
        "t10k-images-idx3-ubyte": "2646ac647ad5339dbf082846283269ea",
        "t10k-labels-idx1-ubyte": "27ae3e4e09519cfbb04c329615203637",
        "train-images-idx3-ubyte": "6bbc9ace898e44ae57da46a324031adb",
        "train-labels-idx1-ubyte": "a25bea736e30d166cdddb491f175f624",
    },
    "fashion-mnist": {
        "t10k-images-idx3-ubyte": "8181f5470baa50b63fa0f6fddb340f0a",
        "t10k-labels-idx1-ubyte": "15d484375f8d13e6eb1aabb0c3f46965",
        "train-images-idx3-ubyte": "f4a8712d7a061bf5bd6d2ca38dc4d50a",
        "train-labels-idx1-ubyte": "9018921c3c673c538a1fc5bad174d6f9",
    },
}


def read_split(name: str, root: Path, *, train: bool) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Images as uint8, labels and class names, downloaded to `root` if they are not there."""
    loader = getattr(require("torchvision.datasets", "torch"), SETS[name])
    raw = root / SETS[name] / "raw"
    _check_files(name, raw)
    try:
        # The progress bars would end up in the lesson's output.
        with _stall_limit(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            split = loader(root, train=train, download=True)
    except (OSError, RuntimeError, EOFError, http.client.HTTPException) as error:
        raise RuntimeError(
            f"Could not download {name}: {' '.join(str(error).split())}\n"
            f"Check the connection and try again, or put its four .gz files in {raw}, "
            'or use the bundled "digits".'
        ) from error
    _check_files(name, raw)
    classes = [label.partition(" - ")[0] for label in split.classes]  # MNIST's are "7 - seven"
    return split.data.numpy(), split.targets.numpy(), classes


def _check_files(name: str, raw: Path) -> None:
    for file, checksum in _CHECKSUMS[name].items():
        path = raw / file
        if not path.exists():
            continue
        if hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest() != checksum:
            raise RuntimeError(
                f"{path} is damaged: its checksum is wrong. Delete it, and load {name} again."
            )


@contextmanager
def _stall_limit() -> Iterator[None]:
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_STALL_SECONDS)
    try:
        yield
    finally:
        socket.setdefaulttimeout(before)
