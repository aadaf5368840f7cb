"""The training loop, around a step of your own."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

from helpers import checkpoints
from helpers.checkpoints._directory import Directory
from helpers.checkpoints._save import check_writable, prune
from helpers.training._evaluate import evaluate, metric_names
from helpers.training._feed import Feed, as_arrays, digest, first_batch, make_feed, one_ahead
from helpers.training._resume import History, Record, resume
from helpers.training._steps import Runner, Step


def fit(
    step: Step,
    state: Any,
    train: Any,
    *,
    epochs: int,
    batch_size: int = 128,
    seed: int = 0,
    validation: Any = None,
    eval_step: Callable[..., Any] | None = None,
    checkpoint_dir: Directory | None = None,
    save_every: int | None = None,
    keep: int = 3,
    mesh: Mesh | None = None,
    stream: bool | None = None,
    steps_per_epoch: int | None = None,
    callback: Callable[[int, History], object] | None = None,
    progress: bool = True,
) -> tuple[Any, History]:
    """Train until `epochs` epochs are done. Returns the state, and each metric's mean by epoch.

    Args:
        step: `step(state, *batch)` gives the new state and a loss, or a dict with a "loss".
        state: any pytree of arrays. It is left as it is, even if `step` donates it.
        train: a Dataset or a tuple of arrays, cut as by `data.epoch_indices` with `batch_size`
            and `seed`; or a Grain pipeline of batches that repeats, with `steps_per_epoch`.
        validation: scored after each epoch, as by `evaluate` with `eval_step`.
        checkpoint_dir: gets a checkpoint after each epoch and every `save_every` steps, and keeps
            the latest `keep` and the best. If it holds one already, the run resumes from there.
        mesh: split each batch among these devices, each with a copy of the state.
        stream: whether the data stays on the host. By default it does if it is large.
        callback: `callback(steps_done, history)` runs after each epoch and every `save_every`
            steps, once the checkpoint is written. An exception from it ends the run.
        progress: whether to draw a progress bar.

    Raises:
        NonFiniteError: the loss or the state became NaN or infinite. It holds the bad batch.
    """
    _check_counts(epochs=epochs, batch_size=batch_size, keep=keep)
    _check_counts(save_every=save_every, steps_per_epoch=steps_per_epoch)
    if jax.process_count() > 1:
        raise NotImplementedError("fit runs in one process; lesson 8 has a loop for several hosts")
    feed = make_feed(train, int(batch_size), int(seed), steps_per_epoch, stream)
    runner = Runner(step, state, feed, mesh)
    names = list(runner.names)
    if validation is not None:  # tracing now finds a fault in eval_step before the first epoch
        names += [f"validation_{n}" for n in metric_names(eval_step, state, validation, batch_size)]

    state, record, total = runner.start, Record({}), epochs * feed.steps_per_epoch
    if checkpoint_dir is not None:
        fresh = Record({**_data_settings(train, feed, validation), "metrics": names})
        state, record = resume(checkpoint_dir, state, fresh)
        if record.done > total:
            raise ValueError(f"the saved run is at step {record.done}, past {epochs} epoch(s)")
        if record.done < total:
            check_writable(checkpoint_dir)
        prune(checkpoint_dir, keep)

    spans = _spans(record.done, total, feed, save_every or total)
    chunks = one_ahead(feed.chunks(spans, record.position))
    label = f"resumed at step {record.done}" if record.done else "training"
    bar = tqdm(desc=label, total=total, initial=record.done, unit="step", disable=not progress)
    # The caller may have set the same mesh with Explicit axes, which would clash with ours.
    on_mesh = jax.set_mesh(runner.mesh) if runner.mesh else contextlib.nullcontext()
    with bar, on_mesh, contextlib.closing(chunks):
        for chunk in chunks:
            for newer, metrics in runner.run(state, chunk, record.done):
                state = newer
                record.add_steps(metrics)
                bar.set_postfix(loss=np.mean(metrics["loss"]), refresh=False)
                bar.update(len(metrics["loss"]))
            record.position = chunk.position

            score = None
            if record.done % feed.steps_per_epoch == 0:
                scores = {}
                if validation is not None:
                    scores = evaluate(state, validation, eval_step=eval_step, batch_size=batch_size)
                epoch = record.end_epoch(feed.steps_per_epoch, scores)
                score = epoch.get("validation_loss", epoch["loss"])
            elif record.done % (save_every or total):
                continue
            if checkpoint_dir is not None:
                checkpoints.save(
                    checkpoint_dir, record.done, state, score=score, details=vars(record), keep=keep
                )
            if callback is not None:
                callback(record.done, copy.deepcopy(record.history))
    return state, record.history


def _spans(start: int, stop: int, feed: Feed, save_every: int) -> Iterator[range]:
    """The steps of each chunk. None runs past the end of an epoch or a checkpoint."""
    while start < stop:
        to_next = (period - start % period for period in (feed.steps_per_epoch, save_every))
        span = range(start, start + min(feed.capacity, *to_next))
        yield span
        start = span.stop


def _data_settings(train: Any, feed: Feed, validation: Any) -> dict[str, Any]:
    settings = feed.settings()
    if hasattr(train, "classes"):
        settings["classes"] = [str(name) for name in train.classes]
    if validation is not None:  # scores on other examples could not be ranked against the old
        settings["validation"] = digest(as_arrays(validation) or first_batch(validation))
    return settings


def _check_counts(**values: Any) -> None:
    for name, value in values.items():
        if value is not None and not (isinstance(value, int | np.integer) and value >= 1):
            raise ValueError(f"{name} must be a whole number, at least 1; got {value!r}")
