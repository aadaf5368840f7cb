"""`checkup` finds nothing in the correct steps that the lessons write out.

Lesson 12's NNX step and lesson 14's template run it themselves. `helpers` has its own tests.
"""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.jax_utils import replicate
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from helpers import diagnose, models, training


@pytest.fixture(scope="module")
def batch(digits):
    return digits.train.inputs[:8], digits.train.labels[:8]


@pytest.fixture(scope="module")
def state(batch):
    return training.create_state(models.MLP(width=8), optax.adam(1e-3), batch[0])


def assert_healthy(step, state, *batch, frozen=()):
    diagnose.checkup(step, state, *batch, frozen=frozen).raise_if_failed()


def test_lesson_01(lesson_code):
    lesson, times = lesson_code("01", "position", "loss", "descend"), jnp.linspace(0, 6, 20)
    guess = jax.tree.map(jnp.float32, {"amplitude": 1.0, "decay": 0.7, "frequency": 2.2})
    assert_healthy(jax.jit(lesson["descend"]), guess, times, jnp.cos(3 * times))


def test_lesson_04(lesson_code, state, batch):
    lesson = lesson_code("04", "RunState", "random_step")
    keyed = lesson["RunState"](**vars(state), key=jax.random.key(0))
    assert_healthy(lesson["random_step"], keyed, *batch)


def test_lesson_06(lesson_code, batch):
    names = "like_float16", "MixedMLP", "cross_entropy", "scaled_step"
    lesson = lesson_code("06", *names, SHRINK=2.0**-20)
    model = lesson["MixedMLP"](rounding=lesson["like_float16"])
    state = training.create_state(model, optax.sgd(0.1 * 2**20), batch[0])
    assert_healthy(lesson["scaled_step"], state, *batch, 2.0**24)


def test_lesson_07(lesson_code, state, batch):
    parallel = partial(jax.pmap, axis_name="devices")
    names = "split", "line_loss", "line_step", "device_step"
    lesson = lesson_code("07", *names, parallel=parallel, count=jax.device_count())
    x = lesson["split"](np.linspace(-2, 2, 8, dtype=np.float32))
    line = {"w": np.float32(0), "b": np.float32(0)}
    line, replicas = replicate((line, state), jax.devices(), "devices")
    assert_healthy(lesson["line_step"], line, x, 2 * x - 1)
    assert_healthy(parallel(lesson["device_step"]), replicas, *map(lesson["split"], batch))


def test_lesson_07s_mended_example(lesson_code):
    model, adam = nn.Dense(1), optax.adam(0.05)
    step = lesson_code("07", "gradients", "carrying_step", adam=adam)["carrying_step"]
    x = jax.random.normal(jax.random.key(0), (jax.device_count(), 2, 3))
    params = model.init(jax.random.key(1), x[0])
    replicas = replicate((params, adam.init(params)), jax.devices(), "devices")
    paired = jax.pmap(lambda state, x, y: step(model, *state, x, y)[:2], "devices")
    assert_healthy(paired, replicas, x, x.sum(-1, keepdims=True))


@pytest.mark.parametrize("name", ["step", "averaged_step", "manual_step", "fsdp_step"])
def test_lesson_08(lesson_code, name):
    mesh = Mesh(np.array(jax.devices()), ("data",), axis_types=(AxisType.Auto,))
    whole, by_row = NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))
    shared = lesson_code("08", "make_batch", "storage", mesh=mesh, rng=np.random.default_rng(0))
    batch = shared["make_batch"]()
    state = training.create_state(nn.Embed(16, 16), optax.sgd(0.05, momentum=0.9), batch["inputs"])
    state = state.replace(step=np.int32(0))
    layout = jax.tree.map(shared["storage"], state) if name == "fsdp_step" else whole
    names = "summed_loss", "mean_loss", "per_device", name
    lesson = lesson_code("08", *names, mesh=mesh, whole=whole, layout=layout)
    assert_healthy(lesson[name], jax.device_put(state, layout), jax.device_put(batch, by_row))


def test_lesson_10(lesson_code, batch):
    groups = dict.fromkeys(["conv1", "bn1", "conv2", "bn2"], "frozen") | {"head": "train"}
    tx = optax.partition({"train": optax.adam(3e-3), "frozen": optax.set_to_zero()}, groups)
    state = training.create_stateful_state(models.CNN(), tx, batch[0])
    frozen = ["params/conv*", "params/bn*", "batch_stats"]
    assert_healthy(lesson_code("10", "head_step")["head_step"], state, *batch, frozen=frozen)


def test_lesson_12s_linen_step(lesson_code, state, batch):
    assert_healthy(lesson_code("12", "cross_entropy", "linen_step")["linen_step"], state, *batch)


def test_lesson_13(lesson_code, state, batch):
    assert_healthy(lesson_code("13", "cast", "train_step")["train_step"], state, *batch)


def test_lesson_14_after_its_template(lesson_code, state, batch):
    lesson = lesson_code("14", "mended_step", "scan_epoch")
    assert_healthy(lesson["mended_step"], state, *batch)
    assert_healthy(lesson["scan_epoch"], state, *batch, np.arange(8).reshape(2, 4))
