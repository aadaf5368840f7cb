import jax
import jax.numpy as jnp


def divided_again(scores, allowed):
    weights = jax.nn.softmax(scores) * allowed
    return weights / weights.sum(-1, keepdims=True)


def top_k(logits, k, ruled_out=-jnp.inf, axis=-1):
    threshold = jnp.take(jnp.sort(logits, axis=axis), jnp.array([-k]), axis=-1)
    return jnp.where(logits >= threshold, logits, ruled_out)


def stops_short_of_p(logits, p):
    ordered = jnp.sort(logits, descending=True)
    within = jax.nn.softmax(ordered).cumsum(-1) <= p
    threshold = jnp.where(within, ordered, jnp.inf).min(-1, keepdims=True)
    return jnp.where(logits >= threshold, logits, -jnp.inf)


def only_masked(q, k, v, keys, values, at, slope):
    keys, values = keys.at[at].set(k), values.at[at].set(v)
    scores = jnp.where(jnp.arange(len(keys)) <= at, keys @ q / len(q) ** 0.5, -1e30)
    return jax.nn.softmax(scores) @ values, keys, values


def counts_by_the_input_before(documents):
    inputs = documents[:-1]
    return jnp.tril(inputs[:, None] == inputs), inputs == jnp.roll(inputs, 1)


WRONG = [
    ("16.a", divided_again, "hundreds above"),
    ("16.a", lambda scores, allowed: jax.nn.softmax(scores * allowed), "not a weight of 0"),
    ("16.b", lambda logits, k: top_k(logits, k, ruled_out=0), "can still be drawn"),
    ("16.b", lambda logits, k: top_k(logits, k, axis=None), "its own threshold"),
    ("16.1", stops_short_of_p, "past p stays too"),
    ("16.2", only_masked, "How far is the new token"),
    ("16.3", counts_by_the_input_before, "a fair question"),
    ("16.3", lambda d: (d[:-1, None] == d[:-1], d[:-1] == d[1:]), "can see a later one"),
]
