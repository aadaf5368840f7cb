import itertools

import jax.numpy as jnp
import optax
import pytest
from flax import serialization

from helpers import diagnose, training


def save(state, folder):
    (folder / "state").write_bytes(serialization.to_bytes(state))


def load(template, folder):
    return serialization.from_bytes(template, (folder / "state").read_bytes())


@pytest.fixture(scope="module")
def state(new_state):
    return new_state(training.reference_optimizer(10))


@pytest.fixture
def check(state, batch):
    return lambda restore: diagnose.check_resume(
        training.train_step, state, iter([batch] * 6), save=save, restore=restore
    )


def test_a_whole_state_resumes(check, state):
    assert check(lambda folder: load(state, folder)).ok


def test_a_dummy_schedule(check, new_state):
    dummy = new_state(training.reference_optimizer(1))
    report = check(lambda folder: load(dummy, folder))
    assert report.facts["step"] == 4 and report.findings[0].where == "params/head/bias"
    assert "schedule" in report.findings[0].fix


def test_a_dropped_opt_state(check, state):
    report = check(lambda folder: load(state, folder).replace(opt_state=state.opt_state))
    assert report.facts["step"] == 3 and report.findings[0].where.startswith("opt_state/")


def test_an_optimizer_state_restored_without_a_template(check, state):
    def restore(folder):
        raw = serialization.msgpack_restore((folder / "state").read_bytes())
        return state.replace(**raw)

    (finding,) = check(restore).findings
    assert finding.where == "opt_state" and "from tuple to dict" in finding.message


def test_a_restore_that_returns_something_else(check):
    with pytest.raises(TypeError, match="restore must return the state"):
        check(lambda folder: None)


def test_a_step_that_never_repeats_itself_is_not_blamed_on_the_checkpoint():
    counter, state = itertools.count(), {"w": jnp.zeros(1)}
    report = diagnose.check_resume(
        lambda s, x: optax.apply_updates(s, {"w": next(counter)}),
        state,
        [0, 0],
        save=save,
        restore=lambda folder: load(state, folder),
    )
    assert report.skipped and not report.findings
