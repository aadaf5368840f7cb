"""Save a run's checkpoints in the background, or one checkpoint at once."""

import concurrent.futures
import contextlib
import json
import math
import threading
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax

from helpers import _processes
from helpers import steps as step_layer
from helpers._trees import describe_leaf
from helpers.checkpoints import _agreement, _disk, _leaves, _manifest, _orbax, _weights, _write
from helpers.checkpoints._directory import Directory, folder_of, locate, steps, writing


class Writer:
    """Saves checkpoints while training goes on. Use it in a `with` block.

    Entering checks that the directory can be written, and locks it against other runs. Leaving
    waits for the last save. Under `jax.distributed`, every process makes every call.

    Args:
        keep: how many of the latest checkpoints to keep, besides the one with the lowest score.
        names: for a state that is a tuple, the names to store its items under.
        frozen: the paths of leaves that never change, as in `steps.flatten(state).leaves`. They
            are stored once for the run.
        save_frozen: if False, only their checksums are. `restore` then takes them from its
            template, and refuses other values.
        start: the state as it was before training changed any dtype. `restore` accepts it as a
            template too.
    """

    def __init__(
        self,
        directory: Directory,
        *,
        keep: int = 3,
        names: Sequence[str] = (),
        frozen: Iterable[str] = (),
        save_frozen: bool = True,
        start: Any = None,
    ) -> None:
        if keep < 1:
            raise ValueError(f"keep must be at least 1; got {keep}")
        if len(set(names)) < len(names) or not all(name.isidentifier() for name in names):
            raise ValueError(f"names must be different identifiers; got {names!r}")
        self._root, self._keep = locate(directory), keep
        self._names, self._frozen, self._save_frozen = list(names), set(frozen), save_frozen
        self._start = {p: describe_leaf(x) for p, x in step_layer.flatten(start).leaves.items()}
        self._purpose = f"write checkpoints to {self._root}"
        self._stored_once: dict[str, _leaves.Entry] = {}
        self._thread: concurrent.futures.Executor | None = None
        self._saving: concurrent.futures.Future[None] | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            with _agreement.together(), writing(self._purpose):
                if _processes.is_first():
                    _disk.check_writable(self._root)
                    stack.enter_context(_disk.locked(self._root))
            _orbax.library()
            # Ctrl-C reaches only the main thread, so it can never leave Orbax half started.
            self._thread = stack.enter_context(concurrent.futures.ThreadPoolExecutor(1))
            self._release = stack.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._release:
            thread, self._thread, interrupt = self._thread, None, None
            while thread is not None:
                try:
                    thread = thread.submit(lambda: None).result()  # it runs after any save
                except KeyboardInterrupt as error:
                    interrupt = error
            if kind is None and interrupt is None:
                self.wait()
            else:
                self._finish()  # the other processes may not be leaving
            if interrupt is not None:
                raise interrupt

    def save(
        self, step: int, state: Any, *, score: float | None = None, details: Any = None
    ) -> None:
        """Start a save, once the last is done. On return, `state` may be donated or overwritten."""
        if self._thread is None:
            raise RuntimeError("a Writer saves only inside its `with` block")
        self.wait()
        if step < 0:
            raise ValueError(f"step must be at least 0; got {step}")
        if later := [other for other in steps(self._root) if other >= step]:
            raise ValueError(
                f"cannot save step {step}: {self._root} already holds step {later[-1]}. "
                "A new run needs a new directory."
            )
        manifest, arrays, frozen = self._describe(state)
        manifest = {
            "step": int(step),
            "score": float(score) if score is not None and math.isfinite(score) else None,
            "details": json.loads(json.dumps(details)),
            **manifest,
        }
        on_host = threading.Event()
        self._saving = self._thread.submit(self._write, manifest, arrays, frozen, on_host)
        on_host.wait()

    def wait(self) -> None:
        """Return once the last save is on disk and old ones are deleted, or raise its error."""
        if self._saving is not None:
            with _agreement.together():
                self._finish()

    def set_aside(self, step: int) -> str:
        """Free a damaged checkpoint's name without deleting it. Returns its new name."""
        self.wait()
        folder, name = folder_of(self._root, step), ""
        _processes.gather(None)  # another process may still be reading it
        with _agreement.together(), writing(f"rename the damaged {folder}"):
            if _processes.is_first():
                name = _disk.set_aside(folder)
        return _processes.gather(name)[0]

    def _finish(self) -> None:
        if self._saving is not None:
            error, self._saving = self._saving.exception(), None
            if error is not None:
                raise error

    def _describe(self, state: Any) -> tuple[_manifest.Manifest, dict[str, Any], dict[str, Any]]:
        """The manifest's account of `state`, the arrays that change, and those that do not."""
        flat = step_layer.flatten(state)
        names = self._names if type(state) in (tuple, list) else []
        if names and len(names) != len(state):
            raise ValueError(f"the state has {len(state)} items, but the names are {names}")
        if unknown := self._frozen - flat.leaves.keys():
            raise ValueError(f"frozen names leaves that the state lacks: {sorted(unknown)}")
        paths = {
            _leaves.named(path, state, names): path
            for path in flat.leaves
            if flat.kinds[path] != "setting"
        }
        leaves = {name: flat.leaves[path] for name, path in paths.items()}
        for name, leaf in leaves.items():
            if not _leaves.is_number(leaf):
                raise _not_a_number(name, leaf)
        arrays = {name: _leaves.as_array(leaf) for name, leaf in leaves.items()}
        entries = _leaves.describe(leaves, arrays)
        for name, path in paths.items():
            if flat.kinds[path]:
                entries[name]["kind"] = flat.kinds[path]
            if path in self._start and self._start[path] != describe_leaf(leaves[name]):
                entries[name]["start"] = self._start[path]
        frozen = {name: arrays.pop(name) for name, path in paths.items() if path in self._frozen}
        models = [_leaves.named(p, state, names) for p in _weights.models_in(state, flat.kinds)]
        return {"names": names, "models": models, "leaves": entries}, arrays, frozen

    def _write(
        self,
        manifest: _manifest.Manifest,
        arrays: dict[str, Any],
        frozen: dict[str, Any],
        on_host: threading.Event,
    ) -> None:
        try:
            if frozen and not self._stored_once:
                entries = {path: manifest["leaves"][path] for path in frozen}
                if self._save_frozen:
                    with writing(f"save the frozen leaves in {self._root}"):
                        self._stored_once = _write.write_frozen(self._root, entries, frozen)
                else:
                    self._stored_once = _write.left_out(entries, frozen)
            frozen.clear()
            manifest["leaves"] |= self._stored_once
            _write.write(folder_of(self._root, manifest["step"]), manifest, arrays, on_host.set)
        finally:
            on_host.set()
        if _processes.is_first():
            with writing(f"delete old checkpoints in {self._root}"):
                _disk.prune(self._root, self._keep)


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
    if step < 0 or keep < 1:
        raise ValueError(f"step must be at least 0 and keep at least 1; got {step} and {keep}")
    # Outside a model, text is more likely something that the caller expects back than a setting.
    for keys, leaf in jax.tree.leaves_with_path(state, is_leaf=_weights.is_equinox_module):
        if not (_leaves.is_number(leaf) or callable(leaf) or _weights.is_equinox_module(leaf)):
            raise _not_a_number(jax.tree_util.keystr(keys, simple=True, separator="/"), leaf)
    writer = Writer(directory, keep=keep)
    writer._purpose = f"save step {step} in {locate(directory)}"
    with writer:
        writer.save(step, state, score=score, details=details)


def _not_a_number(path: str, leaf: Any) -> TypeError:
    return TypeError(f"only numbers can be saved, and {path!r} is a {type(leaf).__name__}")
