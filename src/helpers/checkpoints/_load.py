"""Read a checkpoint: all of it strictly, a named part, or whatever fits a new model."""

from collections.abc import Iterable
from typing import Any, Literal

import jax
from etils import epath
from flax.traverse_util import unflatten_dict

from helpers._trees import Difference, differences, leaves_by_path
from helpers.checkpoints import _arrays
from helpers.checkpoints._directory import (
    Directory,
    best_step,
    folder_of,
    locate,
    read_manifest,
    readable_scores,
    steps,
)

Step = int | Literal["latest", "best"]


def restore(directory: Directory, template: Any, *, step: Step = "latest", part: str = "") -> Any:
    """The saved values in the structure of `template`, and on its devices.

    `part`, such as "params", reads that subtree alone. Any difference in paths, shapes or dtypes
    raises a ValueError that lists them all.
    """
    folder = _choose(directory, step)
    entries, wanted = _entries(folder, part), leaves_by_path(template)
    if found := _compare(entries, wanted):
        lines = "".join(f"\n  {difference.path}: {_explain(difference)}" for difference in found)
        raise ValueError(f"{folder} does not match this state:{lines}")
    return _fill(template, _arrays.read(folder, entries))


def restore_partial(
    directory: Directory,
    template: Any,
    *,
    step: Step = "latest",
    part: str = "params",
    skip: Iterable[str] = (),
) -> tuple[Any, dict[str, str]]:
    """Load the leaves of `part` that fit `template`, and keep the template's values for the rest.

    Returns the tree, and for each path that was not loaded, the reason. Name in `skip` what must
    stay new even if it fits, such as "head" for as many classes as before.
    """
    folder = _choose(directory, step)
    entries, wanted = _entries(folder, part), leaves_by_path(template)
    skipped = {difference.path: _explain(difference) for difference in _compare(entries, wanted)}
    for prefix in [skip] if isinstance(skip, str) else skip:
        paths = [path for path in wanted if _within(path, prefix)]
        if not paths:
            raise ValueError(f"skip names {prefix!r}, but the template has {_top_level(wanted)}")
        skipped |= dict.fromkeys(paths, "skipped as asked")
    fitting = {path: entries[path] for path in wanted if path not in skipped}
    if not fitting:
        raise ValueError(
            f"nothing in {folder} fits: {part!r} holds {_top_level(entries)}, "
            f"and the template has {_top_level(wanted)}"
        )
    return _fill(template, _arrays.read(folder, fitting)), skipped


def load_variables(directory: Directory, *, step: Step = "latest") -> dict[str, Any]:
    """`params`, and `batch_stats` if there are any, for `model.apply`. Needs no template."""
    folder = _choose(directory, step)
    entries = _entries(folder, "")
    chosen = {p: e for p, e in entries.items() if p.split("/")[0] in ("params", "batch_stats")}
    if not chosen:
        raise ValueError(f"{folder} has no 'params'; it holds {_top_level(entries)}")
    return jax.device_put(unflatten_dict(_arrays.read(folder, chosen), sep="/"))


def details(directory: Directory, *, step: Step = "latest") -> Any:
    """What was passed to `save` as `details`. From `fit`: the history, class names and more."""
    return read_manifest(_choose(directory, step))["details"]


def _choose(directory: Directory, step: Step) -> epath.Path:
    saved, root = steps(directory), locate(directory)
    if not saved:
        raise FileNotFoundError(f"there is no checkpoint in {root}")
    if step == "latest":
        return folder_of(root, saved[-1])
    if step == "best":
        for other in saved:  # one that cannot be read may be the best
            read_manifest(folder_of(root, other))
        best = best_step(readable_scores(root))
        if best is None:
            raise FileNotFoundError(f"no checkpoint in {root} has a score, so none is the best")
        return folder_of(root, best)
    if step not in saved:
        raise FileNotFoundError(f'{root} has no step {step!r}: ask for "latest", "best" or {saved}')
    return folder_of(root, step)


def _entries(folder: epath.Path, part: str) -> dict[str, _arrays.Entry]:
    entries = read_manifest(folder)["leaves"]
    if not part:
        return entries
    inside = {p[len(part) + 1 :]: entry for p, entry in entries.items() if _within(p, part)}
    if not inside:
        raise ValueError(f"{folder} has no {part!r}; it holds {_top_level(entries)}")
    return inside


def _compare(entries: dict[str, _arrays.Entry], wanted: dict[str, Any]) -> list[Difference]:
    return differences({path: _arrays.layout(entry) for path, entry in entries.items()}, wanted)


def _explain(difference: Difference) -> str:
    if difference.kind == "missing":
        return f"not in the checkpoint, wanted {difference.wanted}"
    if difference.kind == "extra":
        return f"only in the checkpoint, saved {difference.saved}"
    return f"another {difference.kind}, saved {difference.saved}, wanted {difference.wanted}"


def _fill(template: Any, values: dict[str, Any]) -> Any:
    leaves = [
        _arrays.like(leaf, values[path]) if path in values else leaf
        for path, leaf in leaves_by_path(template).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


def _within(path: str, prefix: str) -> bool:
    return path == prefix or path.startswith(f"{prefix}/")


def _top_level(paths: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(path.split("/")[0] for path in paths))
