"""Settings shared by the unit tests and the lessons."""

import importlib.util
import os
from collections.abc import Generator
from pathlib import Path

import pytest

ROOT = Path(__file__).parent

# Where one of these is false, a lesson's cell says that it was skipped, unlike its stored output.
_PLATFORM_CONDITIONS = [("memory_cap", "available"), ("multihost", "host_name_is_loopback")]
_UNAVAILABLE = pytest.StashKey[str]()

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
    for item in items:
        if item.path.suffix != ".ipynb":
            continue
        if item.path.name.startswith("11_") and importlib.util.find_spec("torch") is None:
            item.add_marker(pytest.mark.skip(reason="lesson 11 needs torch"))
        for module, condition in _PLATFORM_CONDITIONS:
            if f"if {module}.{condition}():" not in item.cell.source:
                continue
            if not getattr(importlib.import_module(f"helpers.{module}"), condition)():
                # Later cells need this one to run, so it is reported as skipped afterwards.
                item.options["check"] = False
                item.stash[_UNAVAILABLE] = f"{module}.{condition}() is false on this machine"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    yield
    if _UNAVAILABLE in item.stash:
        pytest.skip(item.stash[_UNAVAILABLE])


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
