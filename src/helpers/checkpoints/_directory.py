"""The folders of a checkpoint directory, and the manifest that makes one of them a checkpoint.

    step_00000120/manifest.json    the format, each leaf's layout and checksum, any details
    step_00000120/arrays/          the values, written by Orbax

While a folder is being written or deleted, its manifest has the name `manifest.unfinished`. One
rename therefore makes a checkpoint appear or vanish, and marks what a crash left behind as ours.
"""

import json
import os
import re
import zlib
from typing import Any

from etils import epath

FORMAT = 1
MANIFEST, UNFINISHED, ARRAYS = "manifest.json", "manifest.unfinished", "arrays"

Directory = str | os.PathLike[str]


class CheckpointError(OSError):
    """A checkpoint could not be written or read."""


class Damaged(CheckpointError):
    """A checkpoint's files are not as they were written."""


def locate(directory: Directory) -> epath.Path:
    """A local path made absolute, as Orbax demands; a URL as it is."""
    text = os.fspath(directory)
    if re.match(r"gs:[/\\](?![/\\])", text):
        raise ValueError(f"{text} has lost a slash: pass a gs:// URL as a string, not as a Path")
    return epath.Path(text if is_url(text) else os.path.abspath(os.path.expanduser(text)))


def is_url(path: Directory) -> bool:
    return "://" in os.fspath(path)


def folder_of(directory: Directory, step: int) -> epath.Path:
    return locate(directory) / f"step_{step:08d}"


def folders(directory: Directory) -> dict[int, epath.Path]:
    """Everything that is named like a checkpoint, whole or not, by rising step."""
    root = locate(directory)
    names = [path.name for path in root.iterdir()] if root.is_dir() else []
    found = (re.fullmatch(r"step_([0-9]{8}|[1-9][0-9]{8,})", name) for name in names)
    return {step: folder_of(root, step) for step in sorted(int(m[1]) for m in found if m)}


def steps(directory: Directory) -> list[int]:
    """The steps that have a checkpoint, oldest first. A save that was cut short is not one."""
    return [
        step
        for step, folder in folders(directory).items()
        # Arrays with no manifest under either name are a checkpoint too, and a damaged one.
        if (folder / MANIFEST).exists() or ((folder / ARRAYS).exists() and not unfinished(folder))
    ]


def unfinished(folder: epath.Path) -> bool:
    return (folder / UNFINISHED).exists() and not (folder / MANIFEST).exists()


def manifest_text(**fields: Any) -> str:
    body = json.loads(json.dumps({"format": FORMAT, **fields}))  # as a reader will see it
    return json.dumps({**body, "checksum": _checksum(body)}, indent=1) + "\n"


def read_manifest(folder: epath.Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_text())
        newer = manifest["format"] > FORMAT
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{folder} is damaged: {MANIFEST} is missing or unreadable.") from error
    if newer:
        raise CheckpointError(
            f"{folder} has checkpoint format {manifest['format']}, and this version reads formats "
            f"up to {FORMAT}. Upgrade jax-training-course to load it."
        )
    if manifest.pop("checksum", None) != _checksum(manifest):
        raise Damaged(f"{folder} is damaged: {MANIFEST} does not match its checksum.")
    return manifest


def _checksum(body: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())


def readable_scores(directory: Directory) -> dict[int, float | None]:
    """The score, if it has one, of each checkpoint whose manifest this version can read."""
    scores = {}
    for step in steps(directory):
        try:
            scores[step] = read_manifest(folder_of(directory, step))["score"]
        except CheckpointError:
            continue
    return scores


def best_step(scores: dict[int, float | None]) -> int | None:
    ranked = [(score, step) for step, score in scores.items() if score is not None]
    return min(ranked)[1] if ranked else None
