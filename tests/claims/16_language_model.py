"""What lesson 16 claims about a small GPT."""

import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from helpers import language
from lesson_checks import after, varies

# Rounding differs between CPUs and versions, and 1,800 steps make another model of it. Its texts
# then share no line with the stored ones, so the claims below judge them.
varies("gpt, history = ", "validation loss {}", by=0.03)
varies("samples = {", "--- temperature 0.7 ---{rest}")
varies("cheats = {", "no causal mask: validation loss {}", factor=3)
varies("cheats = {", "  writes {...}")
varies("for sampler in ", ": {} ms")
varies("errors = {", "no mask: off by {}", factor=4)
varies("errors = {", "right: off by {}", factor=4)
varies("continuations = ", " goes on {...}")


def _words(text):
    return re.findall(r"[a-z]+", text.lower())


def _real_share(written, text):
    known = set(_words(text))
    return np.mean([word in known for word in _words(written) if len(word) > 2] or [0])


@after("def cut(")
def the_windows_are_the_text(train, validation, train_text, validation_text, decode, CONTEXT):
    assert decode(train[4]) == train_text[CONTEXT : 2 * CONTEXT + 1]
    assert decode(validation[:, 1:].ravel()) == validation_text[1:][: validation[:, 1:].size]


@after("def ngram_loss")
def context_helps_counting_until_the_fifth_character(baselines):
    losses = list(baselines.values())
    assert losses[:5] == sorted(losses[:5], reverse=True) and losses[5] > losses[4]
    assert (round(losses[3], 2), round(losses[4], 2)) == (2.05, 1.78)


@after("def causal(")
def attention_is_jaxs_own_and_blind_to_order(attention, causal):
    q, k, v = np.float32(np.random.default_rng(0).normal(size=(3, 2, 4, 9, 8)))
    with jax.default_matmul_precision("highest"):
        ours = attention(q, k, v, causal(jnp.arange(9), 9))
        theirs = jax.nn.dot_product_attention(*np.swapaxes([q, k, v], 2, 3), is_causal=True)
        backwards = attention(q, k[:, :, ::-1], v[:, :, ::-1], True)
    np.testing.assert_allclose(ours, theirs.swapaxes(1, 2), atol=1e-5)
    np.testing.assert_allclose(ours[:, :, -1], backwards[:, :, -1], atol=1e-5)


@after("def rope(")
def a_score_depends_on_the_distance_alone(shown):
    *two_apart, seven_apart = map(float, re.findall(r"score (\S+)", shown))
    assert np.ptp(two_apart) < 2e-3 < 0.1 < abs(seven_apart - two_apart[0])


@after("gpt, history = ")
def it_beats_the_three_gram_early_and_the_four_gram_in_the_end(history, baselines):
    assert history["validation_loss"][2] < baselines["3-gram"]
    assert history["loss"][-1] < history["validation_loss"][-1] < baselines["4-gram"] - 0.02


@after("gpt, history = ")
def the_validation_text_has_new_speakers(train_text, validation_text):
    speakers = re.findall(r"(?m)^[A-Z]+:$", validation_text)
    assert np.mean([speaker not in train_text for speaker in speakers]) > 0.2


@after("head_weights = ")
def the_first_block_reads_the_last_few_characters(head_weights):
    assert not np.triu(head_weights, 1).any()
    assert np.triu(head_weights, -3)[:, 8:].sum(-1).mean() > 0.6


@after("by_position = {")
def seeing_further_than_in_training_is_far_worse(by_position, CONTEXT):
    window, everything = map(np.asarray, by_position.values())
    assert window[0] - window[8:12].mean() > 0.8 * (window[0] - window[CONTEXT // 2 :].mean())
    assert window[2 * CONTEXT :].mean() < window[CONTEXT // 2 : CONTEXT].mean() + 0.1
    assert everything[2 * CONTEXT :].mean() > window[2 * CONTEXT :].mean() + 0.5


@after("samples = {")
def warm_is_mostly_words_cold_repeats_and_hot_is_not(samples, text):
    def variety(written):
        return len(set(_words(written))) / len(_words(written))

    assert _real_share(samples[0.7], text) > 0.65
    assert _real_share(samples[1.5], text) < 0.55
    assert variety(samples[0.001]) < 0.45 < variety(samples[0.7])


@after("cheats = {")
def both_cheats_score_wonderfully_and_cannot_write(cheats, sample, opening, key, decode, text):
    assert all(history["validation_loss"][-1] < 0.5 for _, history in cheats.values())
    peeking, unshifted = (sample(model, opening, key, 0.7) for model, _ in cheats.values())
    assert _real_share(decode(peeking[15:]), text) < 0.4
    assert (unshifted[15:70] == opening[-1]).all()


@after("for sampler in ")
def the_cache_gives_the_same_tokens(sample, sample_cached, gpt, opening):
    with jax.default_matmul_precision("highest"):
        for seed in (1, 2):
            arguments = gpt, opening, jax.random.key(seed), 0.7
            np.testing.assert_array_equal(sample_cached(*arguments), sample(*arguments))


@after("config = language.Config")
def the_decoder_is_the_lessons_model_and_is_short(decoder, gpt, long_windows):
    with jax.default_matmul_precision("highest"):
        ours, theirs = nnx.jit(lambda a, b, x: (a(x), b(x)))(gpt, decoder, long_windows[:2])
    np.testing.assert_allclose(ours, theirs, atol=2e-3)
    with open(language._decoder.__file__, encoding="utf-8") as source:
        assert abs(len(source.readlines()) - 150) <= 10


@after("errors = {")
def only_left_padding_with_its_mask_is_right(logits_of, gpt, decoder, prompts, ways):
    with jax.default_matmul_precision("highest"):
        alone = logits_of(gpt, prompts[0][None])[0, -1]
        right, *wrong = (
            abs(logits_of(decoder, *way)[0, -1] - alone).max() for way in ways.values()
        )
    assert right < 2e-3 and min(wrong) > 0.3


@after("continuations = ")
def a_left_padded_batch_gives_each_prompts_uncached_tokens(decoder, gpt, prompts, logits_of):
    with jax.default_matmul_precision("highest"):
        for prompt, found in zip(prompts, language.generate(decoder, prompts, 40), strict=True):
            # Each token is the likeliest after those before it, in one whole pass with no padding.
            logits = logits_of(gpt, np.array([[*prompt, *found, *[0] * (10 - len(prompt))]]))
            assert np.asarray(logits)[0, len(prompt) - 1 :][:40].argmax(-1).tolist() == found


@after("def ngram_loss")
def falling_back_on_shorter_contexts_reaches_about_1_68(train_text, validation_text, characters):
    counts = Counter(train_text[i : i + n] for n in range(1, 6) for i in range(len(train_text)))
    counts[""] = len(train_text)

    def probability(gram):
        shorter = probability(gram[1:]) if len(gram) > 1 else 1 / len(characters)
        return (counts[gram] + 5 * shorter) / (counts[gram[:-1]] + 5)

    grams = (validation_text[i : i + 5] for i in range(len(validation_text) - 4))
    assert abs(-np.log([*map(probability, grams)]).mean() - 1.68) < 0.01
