"""Run lessons for their asserts alone, two at a time. No output is compared or stored."""

import argparse
import copy
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError

import course


def run(path: Path, *, startup: Path | None, twice: bool) -> bool:
    notebook, start = course.read(path), time.perf_counter()
    notebook.cells = course.code_cells(notebook)
    if twice:
        notebook.cells += copy.deepcopy(notebook.cells)
    client = NotebookClient(
        notebook,
        timeout=900,
        extra_arguments=[f"--IPKernelApp.exec_files={startup.resolve()}"] if startup else [],
        resources={"metadata": {"path": path.parent}},
    )
    try:
        client.execute()
    except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
        print(f"{path.name}: FAILED\n{error}", flush=True)
        return False
    setup = course.printed(notebook.cells[0]).strip()
    print(
        f"{path.name}: passed in {time.perf_counter() - start:.0f} s. {setup}\n", end="", flush=True
    )
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=course.LESSONS)
    parser.add_argument("--startup", type=Path, help="a file for each kernel to run first")
    parser.add_argument("--twice", action="store_true", help="Run All twice in one kernel")
    options = parser.parse_args()
    with ProcessPoolExecutor(2) as pool:
        task = partial(run, startup=options.startup, twice=options.twice)
        results = list(pool.map(task, options.notebooks))
    print(f"{sum(results)} passed, {len(results) - sum(results)} failed")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
