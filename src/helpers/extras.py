"""Imports of the packages that the course does not install by default."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise one line that says what to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if error.name != package:
            raise  # it is installed but broken, and its own message says how
        raise ModuleNotFoundError(
            f"This needs {package}: run `pip install {package}`, "
            f'or `pip install ".[{extra}]"` in the course folder.',
            name=package,
        ) from None
