import jax
import jax.numpy as jnp
import optax
import pytest

from helpers import diagnose, models, training

LABELS = {"hidden": "frozen", "head": "train"}
HIDDEN = ["params/hidden/bias", "params/hidden/kernel"]


def head_only(tx):
    return optax.partition({"train": tx, "frozen": optax.set_to_zero()}, LABELS)


@pytest.fixture
def check(new_state, batch):
    return lambda tx, frozen: diagnose.check_frozen(
        training.train_step, new_state(tx), *batch, frozen=frozen
    )


def test_a_real_freeze_passes_by_prefix_or_glob(check):
    tx = head_only(optax.adam(0.1))
    for frozen in ("params/hidden", ["params/hidden/"], ["params/hid*"], ["*/hidden"], HIDDEN):
        assert check(tx, frozen).ok


def test_masked_passes_gradients_through(check, found):
    report = check(optax.masked(optax.adam(0.1), {"hidden": False, "head": True}), "params/hidden")
    assert found(report) == [("frozen-moved", path) for path in HIDDEN]
    assert "optax.masked" in report.findings[0].fix


def test_weight_decay_too_small_for_allclose(check):
    tx = optax.chain(optax.freeze({"hidden": True, "head": False}), optax.adamw(1e-3))
    (finding,) = check(tx, "params/hidden").findings
    assert finding.where == "params/hidden/kernel" and "weight decay" in finding.message


def test_parameters_that_do_not_train_and_a_pattern_that_matches_nothing(check, found):
    report = check(head_only(optax.sgd(0.1)), ["hidden", "params/hid"])
    assert found(report) == [
        ("no-match", "hidden"),
        ("no-match", "params/hid"),
        *(("not-training", path) for path in HIDDEN),
    ]
    assert report.findings[0].fix == "Did you mean params/hidden?"


def test_a_slow_start_is_no_fault(check):
    assert check(optax.MultiSteps(optax.sgd(optax.linear_schedule(0, 0.1, 100)), 8), ()).ok


def test_statistics_of_a_frozen_layer(batch, found):
    def labels(params):
        return {name: "train" if name == "head" else "frozen" for name in params}

    tx = optax.partition({"train": optax.sgd(0.1), "frozen": optax.set_to_zero()}, labels)
    args = training.stateful_train_step, training.create_stateful_state(models.CNN(), tx, batch[0])
    report = diagnose.check_frozen(*args, *batch, frozen=["params/conv*", "params/bn*"])
    assert report.ok and "batch_stats/bn1/mean still moves" in report.notes[0]
    report = diagnose.check_frozen(*args, *batch, frozen=["params/conv*", "params/bn2", "*/bn1"])
    assert found(report) == [("frozen-moved", f"batch_stats/bn1/{n}") for n in ("mean", "var")]
    assert "use_running_average" in report.findings[0].fix


def test_a_plain_dict_with_settings_beside_its_weights(found):
    def step(state):
        return {**state, "w": state["w"] - state["lr"]}

    state = {"w": jnp.ones(2), "b": jnp.ones(2), "lr": 0.1, "key": jax.random.key(0)}
    assert found(diagnose.check_frozen(jax.jit(step), state)) == [("not-training", "b")]
    assert diagnose.check_frozen(jax.jit(step), state, frozen=["b", "lr", "key"]).ok
