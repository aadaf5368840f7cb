"""Settings shared by the unit tests and the lessons."""

import os
from pathlib import Path

import pytest

# The stored outputs come from a CPU. Set JAX_PLATFORMS yourself to test on anything else.
os.environ.setdefault("JAX_PLATFORMS", "cpu")


def pytest_configure(config: pytest.Config) -> None:
    # nbval looks for this file in the current folder, which need not be the project's.
    rules = Path(__file__).parent / "notebooks" / "nbval.cfg"
    config.option.nbval_sanitize_with = str(rules)

    # A first import may report on stderr that it builds a font cache, which would fail a lesson.
    import matplotlib.font_manager  # noqa: F401
