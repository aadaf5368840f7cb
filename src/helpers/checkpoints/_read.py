"""Read some of a checkpoint's leaves, each checked against its checksum."""

import math
import os
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.sharding import NamedSharding

from helpers._trees import describe_leaf, is_key
from helpers.checkpoints import _agreement, _checksum, _leaves, _orbax
from helpers.checkpoints._directory import DamagedError, is_url, names_in, reading
from helpers.checkpoints._leaves import Entry


def read(
    folder: epath.Path, entries: Mapping[str, Entry], templates: Mapping[str, Any]
) -> dict[str, Any]:
    """The leaves by path. One whose template is on a mesh is read shard by shard."""
    held = _already_held(entries, templates)
    entries = {path: entry for path, entry in entries.items() if path not in held}
    if absent := [path for path, entry in entries.items() if entry.get("folder", "") is None]:
        raise ValueError(
            f"{folder} was saved without its frozen weights. Restore it into a model that has the "
            f"very weights it was trained with; {len(absent)} are missing or differ, such as "
            f"{absent[0]}."
        )
    arrays: dict[str, Any] = {}
    with _agreement.together():
        for name in dict.fromkeys(entry.get("folder") for entry in entries.values()):
            here = {path: entry for path, entry in entries.items() if entry.get("folder") == name}
            arrays |= _arrays(_frozen_folder(folder, name) if name else folder, here, templates)

    checksums = _checksum.of_arrays({p: arrays[p] for p in entries if "checksum" in entries[p]})
    for path, entry in entries.items():
        found = checksums[path] if path in checksums else zlib.crc32(arrays[path].tobytes())
        if found != entry.get("checksum", entry.get("crc32")):
            where = f" in {entry['folder']}" if "folder" in entry else ""
            raise DamagedError(f"{folder} is damaged: {path}{where} does not match its checksum.")
    return held | {path: _leaves.from_array(arrays[path], entry) for path, entry in entries.items()}


def _already_held(entries: Mapping[str, Entry], templates: Mapping[str, Any]) -> dict[str, Any]:
    """The template's frozen leaves that equal the saved ones: a large base needs no second copy."""
    frozen = {
        path: leaf
        for path, entry in entries.items()
        if "folder" in entry
        and _is_live_array(leaf := templates.get(path))
        and describe_leaf(leaf) == describe_leaf(_leaves.stand_in(entry))
    }
    checksums = _checksum.of_arrays(frozen)
    return {p: leaf for p, leaf in frozen.items() if checksums[p] == entries[p]["checksum"]}


def _is_live_array(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array):
        return not (is_key(leaf) or leaf.is_deleted())
    return isinstance(leaf, np.ndarray)


def _frozen_folder(folder: epath.Path, name: str) -> epath.Path:
    # A link to another run's checkpoint needs that run's frozen leaves.
    root = (folder if is_url(folder) else epath.Path(os.path.realpath(folder))).parent
    with reading(root):
        if name not in names_in(root):
            raise DamagedError(f"{folder} is damaged: its frozen leaves, {root / name}, are gone.")
    return root / name


def _arrays(
    folder: epath.Path, entries: Mapping[str, Entry], templates: Mapping[str, Any]
) -> dict[str, Any]:
    wanted = {
        tuple(entry["array"]): (tuple(entry["shape"]), _sharding(entry, templates.get(path)))
        for path, entry in entries.items()
        if math.prod(entry["shape"])
    }
    found, arrays = _orbax.read(folder, wanted), {}
    for path, entry in entries.items():
        keys, dtype = tuple(entry["array"]), jnp.dtype(entry["dtype"])
        array = found.get(keys) if keys in wanted else np.empty(entry["shape"], dtype)
        array = array if isinstance(array, jax.Array) else np.asarray(array)
        if (list(array.shape), array.dtype) != (entry["shape"], dtype):
            raise DamagedError(f"{folder} is damaged: {path} is not the array that was saved.")
        arrays[path] = array
    return arrays


def _sharding(entry: Entry, template: Any) -> NamedSharding | None:
    sharding = _leaves.placement(template)
    if not isinstance(sharding, NamedSharding):
        return None
    # Format 1's checksum needs the whole array, and keys and scalars are converted on the host.
    return sharding if "checksum" in entry and entry["shape"] and not entry["key"] else None
