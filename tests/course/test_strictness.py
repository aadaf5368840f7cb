"""The project's own pytest settings must turn a wrong lesson red."""

import os
import shutil
import subprocess
import sys

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook, new_output

import course

WARN = "import warnings; warnings.warn('old', DeprecationWarning)"
NO_CAP = "from helpers import memory_cap\nmemory_cap.available = lambda: False"
CELLS = {
    "right": ("print('accuracy 0.98')", "accuracy 0.98\n"),
    "wrong number": ("print('accuracy 0.98')", "accuracy 0.10\n"),
    "wrong line in a report": ("print('cell 3, line 4')", "cell 3, line 5\n"),
    "warning": (WARN, ""),
    "deprecation in helpers": (f"exec({WARN!r}, {{'__name__': 'helpers.models'}})", ""),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("copy")
    for name in ("pyproject.toml", "conftest.py", "notebooks/nbval.cfg", "src/helpers/models.py"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(course.ROOT / name, root / name)
    cells = [
        new_code_cell(
            source, execution_count=1, outputs=[new_output("stream", text=text)] * bool(text)
        )
        for source, text in CELLS.values()
    ]
    cells.append(new_code_cell("'if memory_cap.available():'", execution_count=1))
    (root / "notebooks" / "conftest.py").write_text(NO_CAP)
    nbformat.write(new_notebook(cells=cells), root / "notebooks" / "lesson.ipynb")
    (root / "test_skip.py").write_text("import pytest\ndef test_skip(): pytest.skip('offline')")
    command = [sys.executable, "-m", "pytest", "-rA", "notebooks/lesson.ipynb", "test_skip.py"]
    environment = {**os.environ, "COURSE_NO_SKIP": "1", "PYTHONWARNINGS": ""}
    return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(("number", "name"), list(enumerate(CELLS)))
def test_only_the_right_cell_passes(results, number, name):
    outcome = "PASSED" if name == "right" else "FAILED"
    assert f"{outcome} notebooks/lesson.ipynb::Cell {number}" in results.stdout, results.stdout
    assert results.returncode == 1


def test_a_cell_that_this_platform_cannot_run_counts_as_a_skip(results):
    assert f"FAILED notebooks/lesson.ipynb::Cell {len(CELLS)}" in results.stdout
    assert (
        "allows no skip" in results.stdout and "memory_cap.available() is false" in results.stdout
    )


def test_a_skip_fails_when_none_is_allowed(results):
    assert "FAILED test_skip.py::test_skip" in results.stdout
