"""Imports of the packages that the course does not install by default."""

import importlib
import shlex
import sys
from types import ModuleType

# All of an extra at once, so that one command is enough.
_PACKAGES = {"torch": ["torch", "torchvision"], "onnx": ["jax2onnx==0.13.0", "onnxruntime"]}
# On Linux, PyPI's own build of PyTorch brings 5 GB of CUDA libraries that the course never uses.
_CPU_TORCH = " --extra-index-url https://download.pytorch.org/whl/cpu"


class MissingExtra(ModuleNotFoundError):
    """An optional package is not installed. A notebook shows the message, with no traceback."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or stop with the one command that installs it."""
    importlib.invalidate_caches()  # the learner may have run the command a moment ago
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if error.name != package:
            raise  # it is installed but broken, and its own message says how
        raise MissingExtra(_advice(package, extra), name=package) from None


def _advice(package: str, extra: str) -> str:
    wanted = {package: package} | {
        line.partition("=")[0]: line for line in _PACKAGES.get(extra, [])
    }
    command = "pip install " + " ".join(wanted.values())
    if extra == "torch" and sys.platform == "linux":
        command += _CPU_TORCH
    if "ipykernel" in sys.modules:
        return f"This needs {package}: run `%{command}` in a new cell, then this cell again."
    return f"This needs {package}: run `{shlex.quote(sys.executable)} -m {command}`."
