"""Generated programs with one fault planted at a random place, and their unplanted twins."""

import random
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

from helpers import diagnose

SEEDS = range(10)
SAFE = [
    "jnp.tanh(x) + 0.5",
    "jnp.sin(x @ jnp.ones((4, 4))) + x",
    "jax.nn.softmax(jnp.where(jnp.arange(4) < 3, x, -jnp.inf)) + x",
    "x + jax.lax.stop_gradient(jnp.where(x > 99, jnp.log(x - 99), 0))",
    "x + jax.lax.stop_gradient(jnp.sqrt(x * x - jnp.array([0, 0, 0, 1e9])))[0]",
    "jnp.roll(x, 1) * 0.9",
]
NANS = {
    "x + jnp.log(-1 - x * x)": "forward",
    "x * jnp.exp(200 + x * x)": "forward",
    "x + x.at[jnp.array([0, 1, 7, 2])].get(mode='fill')": "forward",
    "x + jnp.sqrt(x - x)": "backward",
    "x + jnp.where(x > 99, jnp.sqrt(x - 99), 0)": "backward",
}
WRAPPERS = [
    "{f}(x)",
    "jax.jit({f})(x)",
    "jax.checkpoint({f})(x)",
    "jax.vmap({f})(jnp.stack([x, x])).mean(0)",
    "jax.lax.cond(x[0] < 1e9, {f}, jnp.cos, x)",
    "jax.lax.scan(lambda x, _: ({f}(x), None), x, length=2)[0]",
]


def generate(seed, folder, planted=None, safe=SAFE):
    """Four functions, each calling the last through a transformation. Also the planted line."""
    rng, lines, places = random.Random(seed), ["import jax", "import jax.numpy as jnp"], []
    for depth in range(4):
        body = [rng.choice(safe) for _ in range(2)]
        if depth:
            body.insert(rng.randrange(3), rng.choice(WRAPPERS).format(f=f"f{depth - 1}"))
        lines.append(f"def f{depth}(x):")
        for expression in body:
            places += [len(lines)] if expression in safe else []
            lines.append(f"    x = {expression}")
        lines.append("    return x")
    place = rng.choice(places)
    if planted:
        lines[place] = f"    x = {planted}"
    path = folder / f"{'planted' if planted else 'twin'}.py"
    path.write_text("\n".join(lines))
    f = runpy.run_path(str(path))["f3"]
    return jax.value_and_grad(lambda x: jnp.sum(f(x) ** 2)), f"{path.name}:{place + 1}:"


X = jnp.array([0.3, -0.2, 0.8, 0.1])


@pytest.mark.parametrize("seed", range(15))
def test_find_nan(seed, tmp_path):
    fault, direction = list(NANS.items())[seed % len(NANS)]
    fn, place = generate(seed, tmp_path, fault)
    report = diagnose.find_nan(fn, X)
    assert report.findings[0].where.startswith(place), report
    assert report.facts["pass"] == direction, report
    assert diagnose.find_nan(generate(seed, tmp_path)[0], X).ok


@pytest.mark.parametrize("seed", SEEDS)
def test_program_size(seed, tmp_path):
    fn, place = generate(seed, tmp_path, "sum(jnp.sin(x + i) for i in range(70))")
    (finding,) = diagnose.program_size(fn, X).findings
    assert finding.where.startswith(place) and "70 times" in finding.message
    assert diagnose.program_size(generate(seed, tmp_path)[0], X).ok


@pytest.mark.parametrize("seed", range(3))
def test_memory_use(seed, tmp_path):
    wide = "jnp.sort(jnp.sin(x[:, None] * jnp.arange(1e6)))[:, 9]"
    fn, place = generate(seed, tmp_path, wide)
    assert diagnose.memory_use(fn, X, budget=1e6).findings[0].where.startswith(place)
    assert diagnose.memory_use(generate(seed, tmp_path)[0], X, budget=1e6).ok


@pytest.mark.parametrize("seed", range(5))
def test_check_randomness(seed, tmp_path):
    def as_step(fn):
        return lambda x: x - 1e-3 * fn(x)[1]

    fn, place = generate(seed, tmp_path, "x + jax.random.normal(jax.random.key(1), (4,))")
    findings = diagnose.check_randomness(as_step(fn), X).findings
    assert findings and all(finding.where.startswith(place) for finding in findings)
    assert diagnose.check_randomness(as_step(generate(seed, tmp_path)[0]), X).ok


def random_tree(seed):
    """A nested dict, one of its leaves' paths, and a function that changes that leaf."""
    rng = random.Random(seed)

    def grow(depth):
        if depth == 3 or (depth and rng.random() < 0.3):
            return np.full(rng.choice([(2,), (2, 3)]), rng.uniform(1, 2), "float32")
        return {name: grow(depth + 1) for name in rng.sample("abcdef", 2)}

    tree = grow(0)
    keys = rng.choice(jax.tree.leaves_with_path(tree))[0]

    def change(tree, how):
        return jax.tree.map_with_path(lambda path, x: how(x) if path == keys else x, tree)

    return tree, "/".join(key.key for key in keys), change


@pytest.mark.parametrize("seed", SEEDS)
def test_the_checks_on_leaves(seed, tmp_path):
    tree, path, change = random_tree(seed)

    def places(report):
        return [finding.where for finding in report.findings]

    nudge = lambda t: change(t, lambda x: np.nextafter(x, np.float32(9)))  # noqa: E731
    assert places(diagnose.check_frozen(nudge, tree, frozen="*")) == [path]
    assert diagnose.check_frozen(lambda t: t, tree, frozen="*").ok

    file = tmp_path / "tree.msgpack"
    file.write_bytes(serialization.to_bytes(tree))
    assert places(diagnose.diff_checkpoint(file, change(tree, lambda x: x[:1]))) == [path]
    assert diagnose.diff_checkpoint(file, tree).ok

    stacked = jax.tree.map(lambda x: np.stack([x] * 4), tree)
    drifted = change(stacked, lambda x: np.concatenate([x[:3], x[3:] + 1e-6]))
    assert places(diagnose.check_replicas(drifted)) == [path]
    assert diagnose.check_replicas(stacked).ok

    after = jax.tree.map(lambda x: x * 1.01, tree)
    assert places(diagnose.compare_updates(tree, after, change(after, lambda x: x + 0.01))) == [
        path
    ]
    assert diagnose.compare_updates(tree, after, nudge(after)).ok

    watched = diagnose.watch_compiles(jax.jit(lambda t: 0))
    watched(tree), watched(after)
    assert watched.report().ok
    watched(change(tree, lambda x: x.astype("float16")))
    assert places(watched.report()) == [f"t/{path}"]

    def resume(spoil):
        kept = []
        return diagnose.check_resume(
            lambda t, rate: jax.tree.map(lambda x: x * rate, t),
            tree,
            [0.5, 0.9],
            save=lambda state, _: kept.append(state),
            restore=lambda _: spoil(kept[0]),
        )

    assert places(resume(nudge)) == [path]
    assert resume(lambda t: t).ok
