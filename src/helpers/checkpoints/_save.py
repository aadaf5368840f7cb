"""Write a checkpoint so that a crash at any moment leaves the earlier ones as they were."""

import contextlib
import math
import os
import re
import uuid
from collections.abc import Iterator
from typing import Any

import jax
from etils import epath

from helpers._trees import leaves_by_path
from helpers.checkpoints import _arrays
from helpers.checkpoints._directory import (
    ARRAYS,
    MANIFEST,
    UNFINISHED,
    CheckpointError,
    Directory,
    best_step,
    folder_of,
    folders,
    is_url,
    locate,
    manifest_text,
    readable_scores,
    steps,
    unfinished,
)


def save(
    directory: Directory,
    step: int,
    state: Any,
    *,
    score: float | None = None,
    details: Any = None,
    keep: int = 3,
) -> None:
    """Save any pytree of numbers, then delete all but the latest `keep` and the lowest `score`.

    `details` is anything that JSON can hold. The checkpoint is on disk when this returns.
    """
    if jax.process_count() > 1:
        raise NotImplementedError("with several hosts, use Orbax's CheckpointManager directly")
    if step < 0 or keep < 1:
        raise ValueError(f"step must be at least 0 and keep at least 1; got {step} and {keep}")
    if later := [other for other in steps(directory) if other >= step]:
        raise ValueError(
            f"cannot save step {step}: {locate(directory)} already holds step {later[-1]}. "
            "A new run needs a new directory."
        )
    entries, arrays = _arrays.to_host(leaves_by_path(state))
    score = float(score) if score is not None and math.isfinite(score) else None
    text = manifest_text(step=int(step), score=score, details=details, leaves=entries)

    folder = folder_of(directory, step)
    with _explained(f"save step {step} in {folder.parent}"):
        _clear_unfinished(folder)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / UNFINISHED).write_text(text)
            _arrays.write(folder, arrays)
            _flush(folder)
            (folder / UNFINISHED).rename(folder / MANIFEST)
        except Exception:
            with contextlib.suppress(OSError):
                _clear_unfinished(folder)  # give the space back
            raise
    prune(directory, keep)


def prune(directory: Directory, keep: int) -> None:
    """Delete old checkpoints and unfinished saves. Whatever cannot be read is left alone."""
    scores = readable_scores(directory)
    with _explained(f"delete old checkpoints in {locate(directory)}"):
        for step in set(list(scores)[:-keep]) - {best_step(scores)}:
            folder = folder_of(directory, step)
            (folder / MANIFEST).replace(folder / UNFINISHED)
        for folder in folders(directory).values():
            _clear_unfinished(folder)


def check_writable(directory: Directory) -> None:
    """Fail now, not after the first hour of training."""
    root = locate(directory)
    with _explained(f"write checkpoints to {root}"):
        root.mkdir(parents=True, exist_ok=True)
        probe = root / f".probe-{uuid.uuid4().hex}"
        try:
            probe.write_text("probe")
        finally:
            probe.unlink(missing_ok=True)


def set_aside(directory: Directory, step: int) -> str:
    """Free a damaged checkpoint's name without deleting it. Returns its new name."""
    folder = folder_of(directory, step)
    target = folder.with_name(f"{folder.name}.damaged")
    while target.exists():
        target = target.with_name(f"{target.name}.again")
    with _explained(f"rename the damaged {folder}"):
        folder.rename(target)
    return target.name


def _clear_unfinished(folder: epath.Path) -> None:
    if not unfinished(folder):
        return
    for path in list(folder.iterdir()):
        if path.name == ARRAYS or path.name.startswith(f"{ARRAYS}.orbax-checkpoint-tmp"):
            path.rmtree()
    (folder / UNFINISHED).unlink()
    if not is_url(folder):
        with contextlib.suppress(OSError):  # someone keeps a file of their own in it
            os.rmdir(folder)


def _flush(folder: epath.Path) -> None:
    """Get the files from the system's cache to the disk, in case the power goes next."""
    if is_url(folder) or os.name != "posix":
        return
    for parent, _, files in os.walk(folder):
        for name in files:
            with open(os.path.join(parent, name), "rb") as file:
                os.fsync(file.fileno())


@contextlib.contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # TensorStore reports a full disk as a ValueError, at great length
        code = re.search(r"os_error_code='(\d+)'", str(error))
        reason = os.strerror(int(code[1])) if code else getattr(error, "strerror", None) or error
        raise CheckpointError(
            f"Could not {action}: {reason}. Earlier checkpoints are intact. "
            "Check the free space and the permissions, then run again."
        ) from error
