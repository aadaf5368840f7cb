"""What lesson 15 claims about a network that is stuck, and one that is too good."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from lesson_checks import after, varies

GUESS = np.log(10)

# Rounding differs between CPUs and versions, and hundreds of steps magnify it.
varies("fixed, fixed_losses = ", "-> {}, accuracy", by=0.03)
varies("fixed, fixed_losses = ", "accuracy {}%", by=1.5)
varies("leak_report = ", "to {} in", factor=2)
varies("def accuracies", "mean {}%, from {} to {}", by=2)


def _accuracy(model, data):
    return np.mean(model(data.inputs).argmax(-1) == data.labels)


def _ratios(values):
    return np.array(values[1:]) / np.array(values[:-1])


@after("still_stuck, stuck_losses = ")
def six_epochs_teach_it_nothing(still_stuck, stuck_losses, validation):
    assert stuck_losses[-50:].mean() == pytest.approx(stuck_losses[0], abs=0.01)
    assert _accuracy(still_stuck, validation) < 0.13


@after("ordinary = MLP")
def the_first_loss_tells_the_three_apart(loss_fn, stuck, ordinary, one_batch):
    images, labels = one_batch
    assert loss_fn(stuck, images, labels) == pytest.approx(GUESS, abs=1e-4)
    assert loss_fn(stuck, 255 * images, labels) == pytest.approx(GUESS, abs=0.01)
    assert loss_fn(ordinary, images, labels) == pytest.approx(GUESS, abs=0.1)
    assert loss_fn(ordinary, 255 * images, labels) > 3 * GUESS
    assert stuck(images).std(0).mean() < 1e-3 * ordinary(images).std(0).mean()


@after("blind, blind_losses = ")
def a_blind_model_halves_its_loss_down_to_the_entropy(blind, blind_losses, train, validation):
    share = np.mean(train.labels == 0)
    entropy = -share * np.log(share) - (1 - share) * np.log(1 - share)
    assert blind_losses[-50:].mean() == pytest.approx(entropy, abs=0.03)
    assert blind_losses[-50:].mean() < 0.52 * blind_losses[0]
    says_no = np.mean((blind(validation.inputs).argmax(-1) == 1) == (validation.labels == 0))
    assert says_no == pytest.approx(0.9, abs=0.02)


@after("memorising = ")
def one_layer_learns_even_wrong_labels_and_six_do_not(memorising, one_batch):
    shares = np.bincount(one_batch[1]) / len(one_batch[1])
    entropy = -np.sum(shares[shares > 0] * np.log(shares[shares > 0]))
    assert memorising["six layers"][-1] == pytest.approx(entropy, abs=0.03)
    assert memorising["one layer"][-1] < 0.2
    assert memorising["one layer, random labels"][-1] < 0.4 * GUESS


@after("stuck_sizes = ")
def both_signals_shrink_by_about_nine_a_layer(stuck_sizes):
    assert 0.02 * np.sqrt(64 / 2) == pytest.approx(1 / 9, rel=0.02)
    assert np.median(_ratios(stuck_sizes["output"])) == pytest.approx(1 / 9, rel=0.3)
    assert np.median(1 / _ratios(stuck_sizes["gradient"][:-1])) == pytest.approx(1 / 9, rel=0.3)
    assert max(stuck_sizes["update ratio"]) < 1e-6


@after("healthy_sizes = ")
def healthy_layers_are_alike_and_move_by_about_a_thousandth(healthy_sizes):
    for values in healthy_sizes.values():
        assert max(values) < 10 * min(values)
    assert 1e-4 < min(healthy_sizes["update ratio"]) < max(healthy_sizes["update ratio"]) < 1e-2


@after("fixed, fixed_losses = ")
def the_fixed_model_beats_the_linear_one(fixed, fixed_losses, run, linear, batches, validation):
    trained, losses = run(linear, batches)
    assert fixed_losses[-50:].mean() < losses[-50:].mean() < 0.4 * GUESS
    assert _accuracy(fixed, validation) > _accuracy(trained, validation)


@after("fixed, fixed_losses = ")
def adam_hides_the_fault_from_the_third_row(layer_sizes, run, stuck, batches):
    adam = optax.adam(1e-3)
    assert min(layer_sizes(stuck, batches[0], adam)["update ratio"]) > 1e-3
    losses = run(stuck, batches, adam)[1]
    assert losses[10] > 0.98 * GUESS and losses[-50:].mean() < 0.7 * GUESS


@after("rates = jnp.logspace")
def the_sweep_has_a_slope_a_peak_and_a_cliff_and_rescues_nothing(swept):
    accuracy = np.asarray(swept["He initialisation"]["accuracy"])
    assert accuracy[0] < 0.6 * accuracy.max() and accuracy[-1] < 0.15
    assert (accuracy > accuracy.max() - 0.07).sum() >= 3
    assert swept["stddev=0.02"]["accuracy"].max() < 0.13


@after("rates = jnp.logspace")
def the_run_at_a_hundredth_begins_as_the_loop_did(swept, rates, fixed_losses):
    assert np.isclose(rates[4], 0.01)
    losses = swept["He initialisation"]["training"][4]
    np.testing.assert_allclose(losses[:5], fixed_losses[:5], atol=0.01)


@after("def accuracies")
def seeds_hide_one_difference_and_not_the_other(by_rate):
    slow, usual, faster = by_rate.values()
    assert np.ptp(usual) >= 1 and np.ptp(faster) >= 1
    assert slow.max() < min(usual.min(), faster.min())
    assert usual.max() > faster.min() and faster.max() > usual.min()


@after("gallery = gallery_of_runs")
def each_curve_has_the_shape_in_its_title(gallery):
    runs = dict(enumerate(gallery.values(), start=1))
    training = {n: np.asarray(run["training"]) for n, run in runs.items()}
    held = {n: np.asarray(run["validation"]) for n, run in runs.items()}
    assert held[1][0] < 0.5 * GUESS and held[1][-1] < held[1][0]
    assert (np.diff(held[2]) < 0).all() and held[2][2] > 0.7 * GUESS
    assert np.nanmax(training[3]) > 1.3 * training[3][0] and not held[3][-1] < 0.9 * GUESS
    assert held[4][0] > 0.98 * GUESS and held[4][-1] < 0.7 * GUESS
    assert held[5].min() > 0.95 * GUESS
    assert np.log(1 + 9 / np.e) < training[6].min() and held[6][-1] < 0.9 * GUESS
    by_epoch = training[7].reshape(6, -1)
    assert np.corrcoef(by_epoch[2], by_epoch[3])[0, 1] > 0.7  # the teeth come back in each epoch
    assert training[8][-50:].mean() < 0.01 and held[8][-1] > held[8].min() + 0.05
    assert np.allclose(training[9], training[1]) and held[9].min() > GUESS


@after("psychic_losses = ")
def the_model_foretells_dice(psychic_losses):
    assert psychic_losses[-50:].mean() == pytest.approx(np.log(6) / 16, abs=0.03)  # the last of 16


@after("def influence")
def each_position_sees_its_own_label_until_the_padding_is_causal(influence, psychic, causal, rolls):
    tokens = rolls[0, 0, :10]
    assert np.array_equal(np.triu(influence(psychic, tokens), 1), np.eye(10, k=1))
    assert np.array_equal(influence(causal, tokens), np.tri(10) - np.tri(10, k=-3))


@after("causal_losses = ")
def the_causal_model_can_only_guess(causal_losses):
    assert causal_losses[-50:].mean() == pytest.approx(np.log(6), abs=0.02)


@after("torch_kernel = ")
def flax_has_the_defaults_in_the_table(first_weights, rms):
    sizes = [rms(weights[...]) for weights in first_weights.values()]
    assert sizes == pytest.approx([1 / 16, 1 / 16 / np.sqrt(3), 1 / 16, 1], rel=0.02)
    rngs = nnx.Rngs(0)
    assert not nnx.Linear(2, 2, rngs=rngs).bias[...].any()
    assert nnx.Conv(1, 1, 3, rngs=rngs).padding == "SAME"
    assert nnx.BatchNorm(2, rngs=rngs).momentum == 0.99
    assert nnx.LayerNorm(2, rngs=rngs).epsilon == 1e-6
    assert nnx.gelu(2.0) == jax.nn.gelu(2.0, approximate=True) != jax.nn.gelu(2.0, False)
    adamw, one = optax.adamw(1.0), jnp.ones(1)
    assert adamw.update(0 * one, adamw.init(one), one)[0] == pytest.approx(-1e-4)


@after("stuck_report = ")
def the_tool_names_the_fading_and_passes_the_cure(stuck_report, examine, healthy, one_batch):
    assert [finding.kind for finding in stuck_report.findings] == ["vanishing"]
    *earlier, last = stuck_report.facts["update_sizes"].values()
    assert max(earlier) < 1e-5 and 1e-4 < last < 1e-2
    assert examine(healthy, one_batch).ok


@after("leak_report = ")
def the_tool_names_the_convolution_and_passes_the_cure(leak_report, examine, causal, dice, adam):
    (finding,) = leak_report.findings
    assert finding.kind == "sees-future" and "self.conv(" in finding.where
    assert examine(causal, dice[0], adam).ok
