import jax
import jax.numpy as jnp
import optax


def shifted(counted):
    def answer_loss(logits, tokens, starts, lengths, end):
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        in_answer = jnp.arange(1, tokens.shape[1]) >= starts[:, None]
        return losses.mean(where=in_answer & counted(tokens[:, 1:], end))

    return answer_loss


def three_to_a_group(q, k, v):
    k, v = (array[jnp.arange(len(q)) // 3] for array in (k, v))
    return jax.nn.softmax(q @ k.mT / q.shape[-1] ** 0.5) @ v


def side_by_side(first, second):
    return (
        jnp.hstack([first[0], second[0]]),
        jnp.vstack([first[1], second[1]]),
        first[2] + second[2],
    )


WRONG = [
    ("17.a", lambda kernels, rank: sum(2 * rank * n for n, _ in kernels), "for a square kernel"),
    ("17.1", shifted(lambda labels, end: labels != end), "looks just like padding"),
    ("17.1", shifted(lambda labels, end: True), "of the padding is counted"),
    ("17.2", three_to_a_group, "With 8 heads on 4"),
    ("17.3", lambda x, y: (x[0] + y[0], x[1] + y[1], x[2]), "cross terms"),
    ("17.3", side_by_side, "its own alpha / rank"),
]
