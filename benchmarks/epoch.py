"""Seconds an epoch for the reference recipe on full MNIST: a plain loop, fit, and PyTorch.

All start from the same weights and see the same batches. They take turns, so that a slow spell
of the machine falls on each of them. docs/performance.md describes the method.
"""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from _common import load_mnist, machine, parse_arguments, print_table, seconds

from helpers import data, models, training
from helpers.extras import require

torch = require("torch", "torch")

EPOCHS, BATCH = 3, 128
LABELS = {
    "plain": "plain loop over a jitted step",
    "fit": "`training.fit`",
    "torch": "PyTorch, tensors in memory, fused Adam",
    "floor": "the matrix products alone",
}
Tick = Callable[..., None]  # each contender calls it at the end of an epoch


def run_plain(state: Any, train: data.Dataset, tick: Tick) -> Any:
    for epoch in range(EPOCHS):
        for images, labels in data.batches(train, BATCH, epoch=epoch):
            state, _ = training.train_step(state, images, labels)
        tick(jax.block_until_ready(state))
    return state.params


def run_fit(state: Any, train: data.Dataset, tick: Tick) -> Any:
    options: dict[str, Any] = {"batch_size": BATCH, "callback": tick, "progress": False}
    return training.fit(training.train_step, state, train, epochs=EPOCHS, **options)[0].params


def run_torch(state: Any, train: data.Dataset, rates: list[float], tick: Tick) -> Any:
    inputs = torch.from_numpy(train.inputs).flatten(1)
    labels = torch.from_numpy(train.labels).long()
    params = jax.tree.map(lambda p: torch.tensor(np.array(p), requires_grad=True), state.params)
    weights, hidden, head = jax.tree.leaves(params), params["hidden"], params["head"]
    optimizer, schedule = torch.optim.Adam(weights, fused=True), iter(rates)
    for epoch in range(EPOCHS):
        for rows in torch.from_numpy(data.epoch_indices(len(train), BATCH, epoch=epoch)):
            x = torch.addmm(hidden["bias"], inputs.index_select(0, rows), hidden["kernel"]).relu_()
            logits = torch.addmm(head["bias"], x, head["kernel"])
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, labels.index_select(0, rows)).backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
            optimizer.param_groups[0]["lr"] = next(schedule)
            optimizer.step()
        tick()
    return jax.tree.map(lambda p: p.detach().numpy(), params)


def floor_timer(steps: int) -> Callable[[], float]:
    """A step's five matrix products, each by the quicker of XLA and PyTorch, with warm operands."""

    @jax.jit
    def in_xla(a: jax.Array, b: jax.Array) -> jax.Array:
        def body(_: int, carry: Any) -> Any:
            a, b = carry[0].at[0, 0].set(carry[2][0, 0] * 1e-9), carry[1]  # so it cannot be hoisted
            return a, b, a @ b

        return jax.lax.fori_loop(1, steps, body, (a, b, a @ b))[2]

    def in_torch(a: Any, b: Any) -> None:
        out = a @ b
        for _ in range(steps - 1):
            torch.mm(a, b, out=out)

    forward = [(BATCH, 784, 128), (BATCH, 128, 10)]
    backward = [(128, BATCH, 10), (BATCH, 10, 128), (784, BATCH, 128)]
    ways = []
    for m, k, n in forward + backward:
        a, b = torch.rand(m, k), torch.rand(k, n)
        ways.append((partial(in_torch, a, b), partial(in_xla, a.numpy(), b.numpy())))
    return lambda: sum(min(map(seconds, pair)) for pair in ways)


def epoch_seconds(run: Callable[[Tick], Any]) -> np.ndarray:
    times = [time.perf_counter()]
    run(lambda *_: times.append(time.perf_counter()))
    return np.diff(times)


@contextmanager
def compile_seconds() -> Iterator[list[float]]:
    """The time that JAX reports for each lowering and each compile."""
    spent = []

    def listen(event: str, duration: float, **_: Any) -> None:
        if event.endswith(("to_mlir_module_duration", "backend_compile_duration")):
            spent.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield spent
    jax.monitoring.unregister_event_duration_listener(listen)


def nudged(state: Any, seed: int) -> Any:
    """Change half the weights in their last bit, to see how far rounding alone moves the result."""
    rng = np.random.default_rng(seed)

    def nudge(p: Any) -> Any:
        return np.where(rng.random(p.shape) < 0.5, np.nextafter(p, 2 * p), p)

    return state.replace(params=jax.tree.map(nudge, state.params))


def largest_gap(first: Any, second: Any) -> float:
    gaps = jax.tree.map(lambda a, b: np.abs(a - b).max(), first, second)
    return float(max(jax.tree.leaves(gaps)))


def main() -> None:
    arguments = parse_arguments(__doc__, rounds=21)
    train, _, test = load_mnist(arguments.mnist)
    steps = len(train) // BATCH
    optimizer = training.reference_optimizer(EPOCHS * steps)
    state = training.create_state(models.MLP(), optimizer, train.inputs)
    schedule = optax.cosine_decay_schedule(1e-3, EPOCHS * steps, alpha=0.1)
    rates = np.asarray(schedule(np.arange(EPOCHS * steps))).tolist()
    torch.set_flush_denormal(True)  # as XLA does
    runs = {
        "plain": partial(run_plain, state, train),
        "fit": partial(run_fit, state, train),
        "torch": partial(run_torch, state, train, rates),
    }
    floor = floor_timer(steps)

    weights, compiling = {}, {}
    for name, run in runs.items():
        with compile_seconds() as spent:
            weights[name] = run(lambda *_: None)
        compiling[name] = sum(spent)
    floor()
    warm: dict[str, list[Any]] = {name: [] for name in LABELS}
    for _ in range(arguments.rounds):
        for name, run in runs.items():
            warm[name].append(epoch_seconds(run))
        warm["floor"].append([floor()])

    # A run's first epoch includes getting started, and counts under "Whole run" alone.
    epochs = {name: np.array(times)[:, 1 - EPOCHS :] for name, times in warm.items()}
    median = {name: float(np.median(times)) for name, times in epochs.items()}
    accuracy, rows = {}, []
    for name, label in LABELS.items():
        low, high = np.percentile(epochs[name], [25, 75])
        row = [label, f"{median[name]:.3f}", f"{low:.3f} to {high:.3f}", "", "", "", ""]
        if name in runs:
            accuracy[name] = training.accuracy(state.replace(params=weights[name]), test)
            row[3:] = [
                f"{median[name] / median['fit']:.2f}x",
                f"{np.median(np.sum(warm[name], axis=1)):.2f}",
                f"{compiling[name]:.2f}",
                f"{accuracy[name]:.4f}",
            ]
        rows.append(row)

    gaps = {name: largest_gap(weights["plain"], weights[name]) for name in ("fit", "torch")}
    controls = [run_plain(nudged(state, seed), train, lambda *_: None) for seed in range(8)]
    rounding = sorted(largest_gap(weights["plain"], control) for control in controls)

    print(f"{machine()}, torch {torch.__version__}")
    print(f"{len(train):,} images, {steps} steps an epoch, {arguments.rounds} runs of {EPOCHS}.")
    header = ["", "Seconds an epoch", "Middle half", "Against `fit`", "Whole run (s)"]
    print_table([*header, "Compiling, once (s)", "Test accuracy"], rows)
    print(
        f"\nLargest difference from the plain loop's final weights: `fit` {gaps['fit']:.1e}, "
        f"PyTorch {gaps['torch']:.1e}.\nThe plain loop against itself, with the last bit of its "
        f"first weights changed in 8 ways: {rounding[0]:.1e} to {rounding[-1]:.1e}."
    )
    if arguments.json:
        print(json.dumps({**median, "accuracy": accuracy, "largest_difference": gaps}))


if __name__ == "__main__":
    main()
