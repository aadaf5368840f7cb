"""The training loop, around a step of your own."""

import contextlib
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
from jax.sharding import Mesh

from helpers import _processes, checkpoints
from helpers.steps import flatten
from helpers.training import _logs, _monitor, _resume
from helpers.training._evaluate import Scorer, Weights
from helpers.training._examples import as_arrays, digest, first_batch, numbered_like
from helpers.training._feed import NEEDS_EPOCH, Feed, make_feed
from helpers.training._placement import candidates, first_that_traces
from helpers.training._record import History, Record
from helpers.training._run import Progress, Run
from helpers.training._runner import Runner
from helpers.training._schedule import Schedule, check_counts
from helpers.training._traced_step import trace_step


def fit(
    step: Callable[..., Any],
    state: Any,
    train: Any,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int = 128,
    seed: int = 0,
    validation: Any = None,
    eval_step: Callable[..., Any] | None = None,
    validation_weights: Weights = None,
    evaluate_every: int | None = None,
    monitor: str | None = None,
    mode: Literal["min", "max"] | None = None,
    patience: int | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    save_every: int | None = None,
    keep: int = 3,
    save_frozen: bool = True,
    log: Any = None,
    log_every: int | None = None,
    on_progress: Callable[[Progress], object] | None = None,
    callback: Callable[[int, History], object] | None = None,
    progress: bool = True,
    mesh: Mesh | None = None,
    batch_axes: str | Sequence[str] | None = None,
    donate: bool = False,
    stream: bool | None = None,
    steps_per_epoch: int | None = None,
) -> tuple[Any, History]:
    """Train for `epochs` epochs or `steps` steps in all. Returns the state and the history.

    The history has an entry for each epoch: every metric's mean, and the validation scores.

    Args:
        step: your training step, in any form that docs/steps.md lists.
        state: what the step carries. A tuple, such as `(model, optimizer)`, stands for its
            leading arguments. It is left as it is, and a trained copy is returned.
        train: a Dataset, or a tuple or dict of arrays, cut as by `data.epoch_indices` with
            `batch_size` and `seed`; or a Grain pipeline of batches that repeats.
        validation: scored for each entry, as by `evaluate` with `eval_step` and
            `validation_weights`.
        evaluate_every: make an entry after this many steps, and not after each epoch.
        monitor: the metric that decides which checkpoint is the best. `mode` says which way.
        patience: stop once this many entries have passed with no better `monitor`.
        checkpoint_dir: gets a checkpoint at each entry and every `save_every` steps, and keeps
            the latest `keep` and the best. If it holds one already, the run resumes from there.
        save_frozen: if False, checkpoints leave out the weights that the step never changes, such
            as the base under a LoRA adapter. They can then be restored only onto those weights.
        log: a .csv file's path, a TensorBoard writer, or a list of those. It gets each entry,
            and every `log_every` steps that step's own metrics.
        on_progress: is given a `Progress`, with the state and the step's metrics, at those times.
        callback: `callback(steps_done, history)` runs once each checkpoint is on disk, or would
            be. Either function may raise `StopTraining`. Any other exception is passed on.
        progress: whether to draw a progress bar.
        mesh: split each batch along `batch_axes` of this mesh; by default, along all of them.
            A sharded leaf stays sharded, and any other is replicated.
        donate: give up the arrays of `state`, so that training needs no second copy of them.
        stream: whether the data stays on the host. By default it does if it is large.
        steps_per_epoch: how many of a Grain pipeline's batches make an epoch.

    Raises:
        NonFiniteError: the loss or the state became NaN or infinite. It holds the bad batch.
    """
    if (epochs is None) == (steps is None):
        raise TypeError("give the run's length as epochs or as steps, but not both")
    check_counts(epochs=epochs, steps=steps, batch_size=batch_size, keep=keep, patience=patience)
    check_counts(evaluate_every=evaluate_every, save_every=save_every, log_every=log_every)
    check_counts(steps_per_epoch=steps_per_epoch)
    logs = _logs.destinations(log)
    feed = make_feed(train, int(batch_size), int(seed), steps_per_epoch, stream)
    epoch = feed.steps_per_epoch
    if not (total := steps or (epochs or 0) * (epoch or 0)):
        raise ValueError(f"{NEEDS_EPOCH}, or measure the run in steps")
    schedule = Schedule(int(total), epoch, evaluate_every or epoch, save_every, log_every)

    start = flatten(state)
    for path, leaf in start.numbers.items():
        if isinstance(leaf, jax.Array) and leaf.is_deleted():
            raise ValueError(
                f"the state's {path or 'array'} was donated to an earlier call. Pass the state "
                "that the call returned or, to resume from a checkpoint, a newly made one."
            )
    traced = first_that_traces(
        lambda placement: trace_step(step, start, feed.first, placement),
        candidates(start.numbers.values(), feed.first, mesh, batch_axes),
    )
    runner = Runner(traced, feed, int(seed), donate)
    del traced  # it holds the first state, which may be a copy
    for doubt in runner.binding.convention.doubts:
        warnings.warn(doubt, stacklevel=2)

    names, state_names, scorer = list(runner.names), runner.binding.state_names, None
    if validation is not None:
        renumbered = numbered_like(train, validation)
        scorer = Scorer(eval_step, renumbered, batch_size, validation_weights, state_names)
        names += [f"validation_{name}" for name in scorer.names(runner.held.state())]
    saving = checkpoint_dir is not None
    chosen = _monitor.choose(names, monitor, mode, needed=bool(patience), wanted=saving)

    record = Record({"metrics": names})
    if saving or jax.process_count() > 1:
        record.settings = _data_settings(train, feed, validation) | record.settings
        _require_agreement(record.settings | {"length and pauses": repr(schedule)})
    by_step = bool(steps or evaluate_every)
    run = Run(runner, feed, schedule, record, scorer, chosen, patience, checkpoint_dir, by_step)
    with contextlib.ExitStack() as cleanup:
        if checkpoint_dir is not None:
            record.numbers, record.versions = _resume.numbers_in(runner), _resume.versions()
            writer = checkpoints.Writer(
                checkpoint_dir,
                keep=keep,
                names=state_names,
                frozen=runner.held.frozen,
                save_frozen=save_frozen,
                start=state,
            )
            run.resume(lambda: cleanup.enter_context(writer), monitor is not None)
        run.train(logs, on_progress, callback, progress)
    return runner.held.state(), run.history()


def _data_settings(train: Any, feed: Feed, validation: Any) -> dict[str, Any]:
    settings = feed.settings()
    if hasattr(train, "classes"):
        settings["classes"] = [str(name) for name in train.classes]
    if validation is not None:  # scores on other examples could not be ranked against the old
        settings["validation"] = digest(as_arrays(validation) or first_batch(validation))
    return settings


def _require_agreement(settings: dict[str, Any]) -> None:
    first, *others = _processes.gather(settings)
    if differing := [name for name in first if any(o.get(name) != first[name] for o in others)]:
        raise ValueError(
            f"the processes differ in {', '.join(differing)}. Give each the same data and "
            "settings: it takes its own part of every batch."
        )
