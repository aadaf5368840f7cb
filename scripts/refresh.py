"""Run lessons in a new kernel each, and store clean outputs. A lesson that fails is left alone."""

import argparse
import os
import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

import course
from stamp import stamp_setup


def refresh(path: Path) -> None:
    notebook = course.read(path)
    stamp_setup(notebook, course.SETUP_CELL.read_text("utf-8"))
    NotebookClient(
        notebook,
        timeout=600,
        record_timing=False,
        coalesce_streams=True,
        resources={"metadata": {"path": path.parent}},
    ).execute()
    stamp_setup(notebook, course.SETUP_CELL.read_text("utf-8"))  # the kernel added its versions
    for number, cell in enumerate(notebook.cells):
        cell.id = f"cell-{number}"  # random ids would differ at every edit through jupytext
        cell.metadata = {k: v for k, v in cell.metadata.items() if k in ("tags", "jupyter")}
        for output in cell.get("outputs", []):
            if output.get("name") == "stderr":
                raise ValueError(f"this cell wrote to stderr:\n{cell.source}\n\n{output.text}")
    nbformat.write(notebook, path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=course.LESSONS)
    os.environ.update(COURSE_DATASET="digits", JAX_PLATFORMS="cpu", COURSE_NO_SKIP="1")
    failed = False
    for path in parser.parse_args().notebooks:
        start = time.perf_counter()
        try:
            refresh(path)
            print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)
        except (CellExecutionError, ValueError) as error:
            print(f"{path.name}: not stored\n{error}", file=sys.stderr)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
