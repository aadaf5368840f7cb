"""Write one folder: Orbax saves the arrays, and the manifest follows with their checksums."""

import contextlib
import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from etils import epath

from helpers import _processes
from helpers.checkpoints import _agreement, _checksum, _disk, _manifest, _orbax
from helpers.checkpoints._directory import (
    ARRAYS,
    CheckpointError,
    folder_of,
    names_in,
    numbers,
    writing,
)
from helpers.checkpoints._leaves import Entry


def write(
    folder: epath.Path,
    manifest: _manifest.Manifest,
    arrays: dict[str, Any],
    on_host: Callable[[], None] = lambda: None,
) -> None:
    """Takes the arrays out of `arrays`, and calls `on_host` once it needs the devices no more."""
    entries, action = manifest["leaves"], f"save {_title(folder, manifest)}"
    with _agreement.together(), writing(action):
        if _processes.is_first():
            _disk.begin(folder)
    try:
        with writing(action):
            # Orbax refuses an empty array, which its entry describes in full.
            stored = {tuple(entries[path]["array"]): a for path, a in arrays.items() if a.size}
            shards = _to_host(arrays)
            with _orbax.saving(folder, stored):
                stored.clear()
                arrays.clear()
                on_host()
                share = {path: _checksum.of_shards(shards.pop(path)) for path in list(shards)}
            checksums = _collect(folder, share)
            if _processes.is_first():
                for path, checksum in checksums.items():
                    entries[path]["checksum"] = checksum
                _disk.commit(folder, manifest)
    except CheckpointError:
        if _processes.is_first():
            with contextlib.suppress(OSError):
                _disk.clear(folder)  # give the space back
        raise


def write_frozen(
    root: epath.Path, entries: dict[str, Entry], arrays: dict[str, Any]
) -> dict[str, Entry]:
    """Store leaves that never change, unless the run has already. Returns where each one is."""
    for path, checksum in _checksum.of_arrays(arrays).items():
        entries[path]["checksum"] = checksum
    found = numbers(names_in(root), "frozen")
    same = [number for number in found if _holds(folder_of(root, number, "frozen"), entries)]
    number, stored = _processes.gather([max(same or [max(found, default=-1) + 1]), bool(same)])[0]
    folder = folder_of(root, number, "frozen")
    if not stored:
        write(folder, {"leaves": entries}, arrays)
    return {path: {**entry, "folder": folder.name} for path, entry in entries.items()}


def left_out(entries: dict[str, Entry], arrays: dict[str, Any]) -> dict[str, Entry]:
    """The entries of frozen leaves that no folder holds, by which a reader can recognise them."""
    checksums = _checksum.of_arrays(arrays)
    return {p: {**entry, "checksum": checksums[p], "folder": None} for p, entry in entries.items()}


def _holds(folder: epath.Path, entries: dict[str, Entry]) -> bool:
    try:
        return _manifest.read(folder)["leaves"] == entries and ARRAYS in names_in(folder)
    except CheckpointError:
        return False


def _title(folder: epath.Path, manifest: _manifest.Manifest) -> str:
    what = f"step {manifest['step']}" if "step" in manifest else "the frozen leaves"
    return f"{what} in {folder.parent}"


def _to_host(arrays: dict[str, Any]) -> dict[str, _checksum.Shards]:
    """The caller may overwrite a NumPy array. JAX reuses no buffer that the host still views."""
    for array in arrays.values():
        for shard in getattr(array, "addressable_shards", ()):
            if shard.replica_id == 0:
                shard.data.copy_to_host_async()  # start them all before waiting for any
    return {
        path: _checksum.own_shards(array.copy() if isinstance(array, np.ndarray) else array)
        for path, array in arrays.items()
    }


def _collect(folder: epath.Path, share: dict[str, int]) -> dict[str, int]:
    """Add up the shares in the first process. They travel as files, since the devices are busy."""
    files = [folder / f"{_disk.CHECKSUMS}{number}" for number in range(1, jax.process_count())]
    if not _processes.is_first():
        files[jax.process_index() - 1].write_text(json.dumps(share))
    _orbax.barrier()
    shares = [share]
    for file in files if _processes.is_first() else []:
        shares.append(json.loads(file.read_text()))
        file.unlink()
    return _checksum.added(shares)
