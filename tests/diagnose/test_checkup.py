import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from helpers import diagnose, models, training

W = {"w": jnp.ones(3)}


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def mlp(batch):
    state = training.create_state(models.MLP(), training.reference_optimizer(10), batch[0])
    return training.train_step, state, *batch


def cnn(batch):
    state = training.create_stateful_state(models.CNN(), optax.adam(1e-3), batch[0])
    return training.stateful_train_step, state, *batch


def transformer(batch):
    tokens = np.arange(16, dtype="int32").reshape(2, 8)
    model = models.Transformer(width=8, layers=1)
    return training.train_step, training.create_state(model, optax.sgd(0.1), tokens), tokens, tokens


def with_nnx(batch):
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(16, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    model = nnx.Sequential(*layers)
    graph, state = nnx.split((model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)))

    @jax.jit
    def step(state, images, labels):
        model, optimizer = nnx.merge(graph, state)
        loss, grads = nnx.value_and_grad(lambda m: cross_entropy(m(images.reshape(8, -1)), labels))(
            model
        )
        optimizer.update(model, grads)
        return nnx.state((model, optimizer)), loss

    return step, state, *batch


def with_equinox(batch):
    model, tx = eqx.nn.MLP(16, 8, 8, 1, key=jax.random.key(0)), optax.adam(0.1)

    @eqx.filter_jit
    def step(state, images, labels):
        model, opt_state = state
        loss, grads = eqx.filter_value_and_grad(
            lambda m: cross_entropy(jax.vmap(m)(images.reshape(8, -1)), labels)
        )(model)
        updates, opt_state = tx.update(grads, opt_state)
        return (eqx.apply_updates(model, updates), opt_state), loss

    return step, (model, tx.init(eqx.filter(model, eqx.is_array))), *batch


@pytest.mark.parametrize("build", [mlp, cnn, transformer, with_nnx, with_equinox])
def test_healthy_steps_get_no_finding(build, batch):
    args = build(batch)
    report = diagnose.checkup(*args)
    assert report.ok and len(report.facts["passed"]) == 6, report
    diagnose.find_nan(*args).raise_if_failed()


def test_nnx_evaluation_that_was_left_in_training_mode(found):
    model = nnx.BatchNorm(3, rngs=nnx.Rngs(0))

    def evaluate(model, x):
        return model, model(x)

    report = diagnose.check_frozen(evaluate, model, jnp.eye(3), frozen="*")
    assert found(report) == [("frozen-moved", "mean"), ("frozen-moved", "var")]
    model.eval()
    assert diagnose.check_frozen(evaluate, model, jnp.eye(3), frozen="*").ok


def test_a_nan_at_a_later_step():
    def step(state):
        return {"w": state["w"] - 0.6}, jnp.log(state["w"])  # fault

    report = diagnose.checkup(step, W)
    assert report.summary.startswith("at step 3") and report.findings[0].where.endswith("# fault")


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"w": jnp.ones(3, jnp.bfloat16)}, "dtype changed, from bfloat16 to float32"),
        ({"w": jnp.ones(1)}, "shape changed, from (1,) to (3,)"),
        ({"w": jnp.full(3, 1.0)}, "weak type changed"),
    ],
)
def test_a_state_whose_types_change(state, words):
    (finding,) = diagnose.checkup(lambda s, x: {"w": s["w"] - x}, state, jnp.ones(3)).findings
    assert (finding.kind, finding.where) == ("state-type", "w") and words in finding.message


@pytest.mark.parametrize(
    ("old", "new"),
    [(0.1, 0.2), (jnp.ones(3), jnp.full(3, 2.0, "float32")), (np.ones(3), np.full(3, 2.0))],
)
@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: lambda state: f(state)])
def test_a_stale_captured_value(old, new, wrap):
    settings = {"rate": old}

    @jax.jit
    def step(state):
        w = jnp.sin(state["w"])
        return {"w": w - settings["rate"]}  # fault

    before = step(W)
    assert diagnose.checkup(wrap(step), W).ok
    settings["rate"] = new
    (finding,) = diagnose.checkup(wrap(step), W).findings
    assert finding.kind == "stale-capture" and finding.where.endswith("# fault")
    np.testing.assert_array_equal(step(W)["w"], before["w"])  # its cache is as it was


def test_a_captured_array_changed_in_place():
    rates = np.ones(3, "float32")
    step = jax.jit(lambda state: {"w": state["w"] - rates})
    step(W)
    assert diagnose.checkup(step, W).ok
    rates *= 2
    is_stale = step(W)["w"][0] == 0  # whether jit copies the array depends on the version
    kinds = [finding.kind for finding in diagnose.checkup(step, W).findings]
    assert kinds == (["stale-capture"] if is_stale else [])


def test_a_stale_flag():
    flags = {"smooth": True}
    step = jax.jit(lambda s: {"w": jnp.sin(s["w"]) if flags["smooth"] else jnp.cos(s["w"])})
    step(W)
    flags["smooth"] = False
    assert "runs sin where the code now says cos" in diagnose.checkup(step, W).findings[0].message


def test_a_traced_flag():
    @jax.jit
    def step(state, train):
        return {"w": state["w"] + 1} if train else state  # fault

    (finding,) = diagnose.checkup(step, W, True).findings
    assert finding.kind == "traced-value" and finding.where.endswith("# fault")


def test_a_step_that_stores_a_tracer():
    totals = {"sum": 0.0}

    @jax.jit
    def step(state):
        totals["sum"] += state["w"].sum()
        return {"w": state["w"] + 1}

    (finding,) = diagnose.checkup(step, W).findings
    assert finding.kind == "tracer-leak" and finding.where.endswith("@jax.jit")


@pytest.mark.parametrize(
    "check",
    [
        diagnose.checkup,
        diagnose.find_nan,
        diagnose.check_frozen,
        diagnose.check_randomness,
        diagnose.memory_use,
        diagnose.program_size,
    ],
)
def test_a_donating_step_harms_neither_arguments_nor_settings(check):
    @jax.jit(donate_argnums=(0, 1))
    def step(state, x):
        key, subkey = jax.random.split(state["key"])
        return {"w": state["w"] + jax.random.normal(subkey), "key": key}, x + 1

    state, x = {"w": jnp.ones(3), "key": jax.random.key(0)}, jnp.ones(2)
    settings = dict(jax.config.values)
    check(step, state, x).raise_if_failed()
    assert state["w"].tolist() == [1] * 3 and x.tolist() == [1] * 2
    assert state["key"] == jax.random.key(0) and jax.config.values == settings


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: diagnose.find_nan(jnp.ones(2)), TypeError, "the function itself"),
        (lambda: diagnose.watch_compiles(None), TypeError, "the function itself"),
        (lambda: diagnose.checkup(lambda s: s["w"].sum(), W), TypeError, "return the new state"),
        (lambda: diagnose.checkup(lambda s: (0.0, s), W), TypeError, "first in a tuple"),
        (lambda: diagnose.checkup(lambda s: s, object()), TypeError, "pytree of arrays"),
        (lambda: diagnose.checkup(lambda s: s, W, frozen=[1]), TypeError, "paths or globs"),
        (lambda: diagnose.checkup(abs, jax.eval_shape(lambda: W)), TypeError, "w is only a shape"),
        (lambda: diagnose.memory_use(abs, 1.0, budget="1 GB"), TypeError, "number of bytes"),
        (lambda: diagnose.program_size(abs, 1.0, limit=-1), ValueError, "positive number"),
        (lambda: diagnose.check_replicas("state"), TypeError, "pytree of arrays"),
    ],
)
def test_wrong_arguments_say_what_was_expected(call, error, words):
    with pytest.raises(error, match=words):
        call()
