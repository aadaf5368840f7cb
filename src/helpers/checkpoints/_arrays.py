"""Leaves to NumPy arrays and back, and those arrays to and from disk through Orbax."""

import math
import warnings
import zlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from helpers._trees import is_key
from helpers.checkpoints._directory import ARRAYS, Damaged

Entry = dict[str, Any]  # what the manifest says about one leaf


def to_host(leaves: Mapping[str, Any]) -> tuple[dict[str, Entry], dict[str, np.ndarray]]:
    """Each leaf's entry by path, and the arrays by number, as a path may hold any character."""
    entries, arrays = {}, {}
    for number, (path, leaf) in enumerate(leaves.items()):
        python = type(leaf) in (bool, int, float)
        numeric = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OSUMm"
        if not (python or numeric or isinstance(leaf, jax.Array)):
            raise TypeError(f"only numbers can be saved, and {path!r} is a {type(leaf).__name__}")
        array = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        entries[path] = {
            "array": str(number),
            "shape": array.shape,
            "dtype": array.dtype.name,
            "python": python,
            "key": str(jax.random.key_impl(leaf)) if is_key(leaf) else None,
            "checksum": zlib.crc32(array.tobytes()),
        }
        if array.size:  # Orbax refuses an empty array, which its entry describes in full
            arrays[str(number)] = array
    return entries, arrays


def write(folder: epath.Path, arrays: dict[str, np.ndarray]) -> None:
    if arrays:
        # Orbax packs the arrays into a few files, which it finds again by a glob. A bracket in
        # the path defeats that and leaves an unreadable checkpoint, so there it must not pack.
        with _orbax().PyTreeCheckpointer(use_ocdbt="[" not in str(folder)) as checkpointer:
            checkpointer.save(folder / ARRAYS, arrays)


def read(folder: epath.Path, entries: Mapping[str, Entry]) -> dict[str, Any]:
    """These leaves alone, by path, each checked against its checksum."""
    wanted = {entry["array"]: 0 for entry in entries.values() if math.prod(entry["shape"])}
    arrays = _read_arrays(folder, wanted) if wanted else {}
    leaves = {}
    for path, entry in entries.items():
        empty = np.empty(0, jnp.dtype(entry["dtype"]))
        array = np.asarray(arrays.get(entry["array"], empty))
        if zlib.crc32(array.tobytes()) != entry["checksum"]:
            raise Damaged(f"{folder} is damaged: {path} does not match its checksum.")
        leaves[path] = _from_host(array.reshape(entry["shape"]), entry)
    return leaves


def _read_arrays(folder: epath.Path, wanted: dict[str, int]) -> dict[str, Any]:
    ocp = _orbax()
    as_numpy = dict.fromkeys(wanted, ocp.RestoreArgs(restore_type=np.ndarray))
    args = ocp.args.PyTreeRestore(wanted, restore_args=as_numpy, partial_restore=True)
    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            return checkpointer.restore(folder / ARRAYS, args=args)
    except (PermissionError, ConnectionError, TimeoutError, MemoryError):
        raise  # these say nothing about the files
    except Exception as error:  # Orbax and TensorStore report damage with many types
        raise Damaged(f"{folder} is damaged: Orbax cannot read its arrays.") from error


def _from_host(array: np.ndarray, entry: Entry) -> Any:
    if entry["key"]:
        return jax.random.wrap_key_data(jnp.asarray(array), impl=entry["key"])
    return array.item() if entry["python"] else array


def layout(entry: Entry) -> Any:
    """A stand-in with the saved leaf's shape and dtype, made without reading it."""
    return _from_host(
        np.broadcast_to(np.zeros((), jnp.dtype(entry["dtype"])), entry["shape"]), entry
    )


def like(template: Any, value: Any) -> Any:
    """`value` as the kind of leaf that `template` is, on its devices: nothing will recompile."""
    if isinstance(template, np.ndarray | np.generic):
        return np.asarray(value, template.dtype)
    if not isinstance(template, jax.Array | jax.ShapeDtypeStruct):
        return np.asarray(value).item()
    if not is_key(template):
        value = np.asarray(value, template.dtype)
        value = value.item() if template.weak_type and not template.shape else value
    placed = getattr(template, "committed", True)
    return jax.device_put(value, template.sharding if placed else None)


def _orbax() -> ModuleType:
    # It takes seconds to import, and warns about its own use of JAX.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        import orbax.checkpoint

    return orbax.checkpoint
