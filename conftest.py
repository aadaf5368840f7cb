"""Settings shared by the unit tests and the lessons."""

import importlib.util
import os
from collections.abc import Generator
from pathlib import Path

import pytest

ROOT = Path(__file__).parent

# The stored outputs come from a CPU. Set JAX_PLATFORMS yourself to test on anything else.
os.environ.setdefault("JAX_PLATFORMS", "cpu")


def pytest_configure(config: pytest.Config) -> None:
    # nbval looks for this file in the current folder, which need not be the project's.
    config.option.nbval_sanitize_with = str(ROOT / "notebooks" / "nbval.cfg")

    # A kernel shows a deprecation in a cell, on stderr, but hides one in helpers. The variable
    # takes exact module names only.
    files = (path.relative_to(ROOT / "src") for path in (ROOT / "src" / "helpers").rglob("*.py"))
    modules = (".".join(path.with_suffix("").parts).removesuffix(".__init__") for path in files)
    os.environ["PYTHONWARNINGS"] = ",".join(f"error::DeprecationWarning:{m}" for m in modules)

    # A first import may report on stderr that it builds a font cache, which would fail a lesson.
    import matplotlib.font_manager  # noqa: F401


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    if importlib.util.find_spec("torch") is None:
        for item in items:
            if item.path.name == "11_pytorch_weights.ipynb":
                item.add_marker(pytest.mark.skip(reason="lesson 11 needs torch"))


def _forbid_skip(report: pytest.TestReport | pytest.CollectReport) -> None:
    """With COURSE_NO_SKIP=1, whatever did not run has failed."""
    if report.skipped and os.environ.get("COURSE_NO_SKIP") == "1":
        report.outcome = "failed"
        report.longrepr = f"COURSE_NO_SKIP=1 allows no skip: {report.longrepr}"
        vars(report).pop("wasxfail", None)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    _forbid_skip(report := (yield))
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    _forbid_skip(report := (yield))
    return report
