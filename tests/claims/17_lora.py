"""What lesson 17 claims about a pretrained model and its adapter.

tests/language/test_against_transformers.py holds the model to transformers, and adapters to peft.
"""

import re
import sys
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from helpers import checkpoints
from lesson_checks import after, varies

# Adam magnifies rounding, which differs between CPUs and versions.
varies("tuned, history = ", ": loss {}", by=0.05)
varies("merged = merge_lora", "up to {}", by=0.001)
varies("def megabytes", "a checkpoint: {} MB", by=0.3)


def _same(first, second):
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return all(np.array_equal(a, b) for a, b in pairs)


@after("def pieces")
def a_common_word_is_one_token_with_its_space_and_a_rare_one_is_several(pieces):
    assert pieces("Any train") == ["Any", " train"] and len(pieces(" Llandudno")) > 2


@after("slips = {")
def the_wrong_theta_writes_other_real_words(shown, OPENING, config):
    written = shown.removeprefix(OPENING).split()
    assert config.rope_theta == 100_000
    assert len(set(written)) > 10 and np.mean([w.strip(".,").isalpha() for w in written]) > 0.9


@after("gaps = {")
def theta_hides_at_first_and_grows_and_epsilon_stays_small(base, slips, passage):
    with jax.default_matmul_precision("highest"):
        right = base(passage)
        theta, epsilon = (np.abs(slip(passage) - right)[0].max(-1) for slip in slips.values())
    assert theta[0] < 1e-3 and theta[-32:].mean() > 3 * theta[1:9].mean() and theta.max() > 5
    assert 1e-3 < epsilon.max() < 0.2


@after("def make_examples")
def the_test_cities_are_new_and_four_ways_name_the_destination_first(SEEN, UNSEEN, WAYS):
    assert not set(SEEN.split()) & set(UNSEEN.split())
    assert sum(way.index("{to}") < way.index("{start}") for way in WAYS) == 4


@after("untuned = {")
def six_examples_go_most_of_the_way_at_nine_times_the_length(untuned, train, tokenizer, as_prompt):
    assert untuned["zero-shot"] == 0 and 0.85 < untuned["few-shot"] < 1
    solved = "".join(f"{as_prompt(request)} {answer}\n\n" for request, answer in train[:6])
    alone = np.mean([len(tokenizer.encode(as_prompt(request))) for request, _ in train])
    assert round(1 + len(tokenizer.encode(solved)) / alone) == 9


@after("class LoRA")
def the_adapter_is_small_and_starts_as_the_base(adapted, base, trainable, count, passage):
    assert (
        trainable == 30 * 8 * (576 + 576 + 576 + 192) and 0.003 < trainable / count(base) < 0.0036
    )
    assert count(nnx.state(adapted, nnx.Param)) == count(base) + trainable
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(adapted(passage), base(passage), atol=1e-3)


@after("def as_arrays")
def the_mask_covers_the_answer_and_one_end_token(as_arrays, train, tokenizer, as_prompt):
    for (request, answer), tokens, mask in zip(train, *as_arrays(train), strict=True):
        assert tokenizer.decode(tokens[mask]) == f" {answer}<|endoftext|>"
        whole = tokenizer.encode(f"{as_prompt(request)} {answer}")
        assert tokens[: len(whole)].tolist() == whole


@after("tuned, history = ")
def only_the_adapter_moved(tuned, adapted):
    before, trained = (nnx.state(model, nnx.LoRAParam, ...) for model in (adapted, tuned))
    assert _same(before[1], trained[1])
    assert all(
        not _same(*pair)
        for pair in zip(*map(jax.tree.leaves, (before[0], trained[0])), strict=True)
    )


@after("merged = merge_lora")
def merging_keeps_the_logits_and_the_base(merge_lora, tuned, base, passage, adapted):
    with jax.default_matmul_precision("highest"):
        merged = merge_lora(tuned)
        np.testing.assert_allclose(merged(passage), tuned(passage), atol=2e-3)
    assert jax.tree.structure(merged) == jax.tree.structure(base)
    assert not _same(merged.blocks[0], base.blocks[0])
    assert _same(base.blocks[0].query, tuned.blocks[0].query.base)


@after("scores = untuned")
def lora_gets_85_per_cent_and_is_level_with_the_few_shot_prompt(scores):
    assert scores["LoRA"] >= 0.85 and abs(scores["LoRA"] - scores["few-shot"]) < 0.1


@after("def megabytes")
def both_files_hold_the_adapter_alone(megabytes, run, shared, received, tuned, adapted, trainable):
    assert megabytes(shared) < 1.05 * 4e-6 * trainable and megabytes(run) < 3.3 * 4e-6 * trainable
    assert _same(received, tuned)
    assert _same(checkpoints.restore(run, adapted, part="model"), tuned)


@after("own_scores = ")
def the_model_knew_the_countries_and_learns_the_question(own_scores, own_train, own_test):
    assert not {e.prompt for e in own_train} & {e.prompt for e in own_test}
    assert min(own_scores) > 0.6


@after("own_scores = ")
def the_lesson_stays_under_3_gb():
    if sys.platform == "linux" and jax.default_backend() == "cpu":
        peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
        assert int(peak[1]) * 1024 < 3e9
