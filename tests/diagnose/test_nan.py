"""In each faulty program the line to blame ends in `# fault`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from helpers import diagnose

FALLING = jnp.array([3.0, 2.0, -1.0, 4.0])


def blamed(fn, *args, direction="forward"):
    report = diagnose.find_nan(fn, *args)
    (finding,) = report.findings
    assert finding.where.startswith("test_nan.py:") and finding.where.endswith("# fault"), report
    assert report.facts["pass"] == direction, report
    return report


def healthy(fn, *args):
    diagnose.find_nan(fn, *args).raise_if_failed()


def mesh(kind=AxisType.Auto, shape=(4,), names=("d",)):
    return jax.make_mesh(shape, names, axis_types=(kind,) * len(shape))


def log(x):
    return jnp.log(x)  # fault


def with_custom_jvp(x):
    f = jax.custom_jvp(log)
    f.defjvp(lambda primals, tangents: (log(primals[0]), tangents[0]))
    return f(x)


def with_custom_vjp(x):
    f = jax.custom_vjp(log)
    f.defvjp(lambda x: (log(x), None), lambda _, g: (g,))
    return f(x)


WRAPPED = {
    "plain": log,
    "jit": jax.jit(log),
    "vmap": jax.vmap(log),
    "remat": jax.checkpoint(log),
    "custom_jvp": with_custom_jvp,
    "custom_vjp": with_custom_vjp,
    "cond": lambda x: jax.lax.cond(x[0] > 0, log, jnp.sin, x),
    "scan": lambda x: jax.lax.map(log, x),
    "pmap": jax.pmap(log),
    "shard_map": jax.shard_map(log, mesh=mesh(), in_specs=P("d"), out_specs=P("d")),
}


@pytest.mark.parametrize("fn", WRAPPED.values(), ids=WRAPPED)
def test_sees_through_every_transformation_with_and_without_a_gradient(fn):
    assert "log(-1) = nan" in blamed(fn, FALLING).findings[0].message
    healthy(fn, abs(FALLING))
    loss = jax.grad(lambda x: jnp.sum(fn(x) ** 2))
    blamed(loss, FALLING)
    healthy(loss, abs(FALLING))


def test_a_masked_nan_before_the_real_one_is_passed_over():
    def loss(p, variance):
        entropy = jnp.where(p > 0, p * jnp.log(p), 0).sum()
        return entropy + jnp.sqrt(variance)  # fault

    blamed(loss, jnp.array([0.0, 0.5]), -4.0)
    healthy(loss, jnp.array([0.0, 0.5]), 4.0)


@pytest.mark.parametrize(
    "mix", [lambda x: x[::-1][::-1], jnp.tanh, lambda x: (x[:, None] @ jnp.ones((1, 3))).sum(1)]
)
def test_two_nans_in_one_array_are_told_apart(mix):
    def fn(x, y):
        decoy = jnp.sqrt(x)
        both = jnp.log(y) + decoy  # fault
        return mix(both)[1:].sum()

    blamed(fn, jnp.array([-1.0, 1, 1]), jnp.array([1.0, 1, -1]))
    healthy(fn, jnp.array([-1.0, 1, 1]), jnp.ones(3))


def test_one_operation_that_passes_one_nan_on_and_makes_another():
    def fn(x):
        shifted = jnp.sqrt(x) - 2
        return jnp.log(shifted)[1]  # fault

    blamed(fn, jnp.array([-1.0, 1.0]))


def masked_root(x):
    root = jnp.sqrt(x)  # fault
    return jnp.where(x > 1, root, x).sum()


def distance(x):
    return jnp.linalg.norm(x - x[0])  # fault


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
@pytest.mark.parametrize("differentiate", [jax.grad, jax.value_and_grad])
@pytest.mark.parametrize(("loss", "x"), [(masked_root, 0.0), (masked_root, -1.0), (distance, 2.0)])
def test_a_finite_loss_with_a_bad_gradient(loss, x, differentiate, wrap):
    report = blamed(differentiate(wrap(loss)), jnp.array([x, 2.0]), direction="backward")
    assert "before the operation" in report.findings[0].fix
    healthy(differentiate(wrap(loss)), jnp.array([3.0, 2.0]))


def test_a_custom_backward_rule_is_blamed_where_its_function_is_called():
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, x), lambda x, g: (g / x,))
    blamed(jax.grad(lambda x: f(x)), 0.0, direction="backward")  # fault


def test_names_the_flax_module_and_the_users_line_not_the_librarys():
    class Scale(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.LayerNorm(epsilon=0, name="norm")(x)  # fault

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(1)(Scale(name="scale")(x)).sum()

    variables = Net().init(jax.random.key(0), FALLING)
    report = blamed(jax.jit(jax.value_and_grad(Net().apply)), variables, jnp.ones(4))
    assert report.facts["module"] == "Net/scale/norm"


def test_a_library_function_traced_earlier_elsewhere_is_blamed_on_this_call():
    jax.jit(lambda x: jnp.std(x, ddof=1))(jnp.ones(1))
    blamed(lambda x: jnp.std(x, ddof=1), jnp.ones(1))  # fault


def test_an_overflow_is_blamed_and_not_the_division_that_makes_it_nan():
    def softmax(x):
        weights = jnp.exp(x)  # fault
        return weights / weights.sum()

    (finding,) = blamed(softmax, jnp.array([1.0, 200.0])).findings
    assert finding.kind == "nan" and "exp(200) = inf" in finding.message
    assert "softmax" in finding.fix


def test_float16_overflow():
    (finding,) = blamed(lambda x: x * x, jnp.float16(300)).findings  # fault
    assert finding.kind == "inf" and "65,504" in finding.fix
    healthy(lambda x: x * x, jnp.bfloat16(300))


def test_a_label_out_of_range():
    def loss(logits, labels):
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()  # fault

    report = blamed(jax.value_and_grad(loss), jnp.ones((3, 5)), jnp.array([1, 5, 2]))
    assert "Index 5 is out of range for a length of 5" in report.findings[0].message
    healthy(jax.value_and_grad(loss), jnp.ones((3, 5)), jnp.array([1, 4, 2]))


@pytest.mark.parametrize("reverse", [False, True])
def test_names_the_iteration_that_reaches_the_output(reverse):
    def fn(xs):
        logs = jax.lax.scan(lambda c, x: (c, log(x)), 0, xs, reverse=reverse)[1]
        return logs[2:5].sum()

    report = blamed(fn, jnp.array([1.0, -1, 1, -2, 1, -3]))
    assert report.facts["within"] == ["scan iteration 3"]


def test_a_long_loop_with_a_spoiled_carry():
    fn = jax.value_and_grad(lambda x: jax.lax.fori_loop(0, 3000, lambda i, c: c * log(x - i), 0.0))
    assert blamed(fn, 40.5).facts["within"] == ["scan iteration 41"]


def test_while_loops_plain_and_batched():
    def countdown(start):
        body = lambda c: (c[0] - 1, c[1] + log(c[0] - 1.5))  # noqa: E731
        return jax.lax.while_loop(lambda c: c[0] > 0.9, body, (start, 0.0))[1]

    assert blamed(countdown, 4.0).facts["within"] == ["while iteration 3"]
    healthy(countdown, 3.8)
    assert blamed(jax.vmap(countdown), jnp.array([1.8, 3.0])).facts["within"] == [
        "while iteration 2"
    ]
    healthy(jax.vmap(countdown), jnp.array([1.8, 3.8]))


COLLECTIVES = {
    "pmean": lambda x: jax.lax.pmean(x, "d"),
    "all_gather": lambda x: jax.lax.all_gather(x, "d", tiled=True),
    "ppermute": lambda x: jax.lax.ppermute(x, "d", [(2, 0), (0, 1)]),
    "psum_scatter": lambda x: jax.lax.psum_scatter(jnp.tile(x, 4), "d", tiled=True),
    "all_to_all": lambda x: jax.lax.all_to_all(jnp.tile(x, 4), "d", 0, 0, tiled=True),
    "axis_index": lambda x: x * jax.lax.axis_index("d"),
    "in a scan": lambda x: jax.lax.scan(lambda c, _: (c + jax.lax.psum(c, "d"), None), x, length=2)[
        0
    ],
}


@pytest.mark.parametrize("collective", COLLECTIVES.values(), ids=COLLECTIVES)
def test_names_the_device_that_a_collective_hides(collective):
    fn = jax.shard_map(lambda x: collective(log(x)), mesh=mesh(), in_specs=P("d"), out_specs=P("d"))
    assert blamed(fn, FALLING).facts["within"] == ["device 2"]
    healthy(fn, abs(FALLING))


def test_a_mesh_of_two_axes():
    grid = mesh(shape=(2, 2), names=("a", "b"))
    body = lambda x: log(jax.lax.psum(x, "b"))  # noqa: E731
    fn = jax.shard_map(body, mesh=grid, in_specs=P("a", "b"), out_specs=P("a"))
    assert blamed(fn, jnp.array([[-1.0, 2], [1, -2]])).facts["within"] == ["device 2"]
    healthy(fn, jnp.array([[-1.0, 2], [3, -2]]))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_arrays_under_a_global_mesh(kind):
    @jax.jit
    def fn(x):
        y = jax.lax.scan(lambda c, _: (c * 2, None), x, length=2)[0]
        return jax.grad(lambda y: (log(y) ** 2).mean())(y)

    with jax.set_mesh(grid := mesh(kind)):
        blamed(fn, jax.device_put(FALLING, NamedSharding(grid, P("d"))))
        healthy(fn, jax.device_put(abs(FALLING), NamedSharding(grid, P("d"))))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_bad_input_is_named_by_its_path(value):
    def loss(state, batch):
        return (state["w"] * batch["x"]).sum()

    report = diagnose.find_nan(loss, {"w": jnp.ones(2)}, {"x": np.array([1, value], "float32")})
    assert [(f.kind, f.where) for f in report.findings] == [("bad-input", "batch/x")]


def test_a_bad_input_that_is_masked_is_only_a_note():
    report = diagnose.find_nan(lambda x: jnp.nansum(x), jnp.array([1, jnp.nan]))
    assert report.ok and "x holds nan" in report.notes[0]


def test_deliberate_infinities_are_no_fault():
    keep = jnp.array([True, True, False, True])
    masked = lambda x: jnp.where(keep, x, -jnp.inf)  # noqa: E731
    healthy(masked, FALLING)
    healthy(lambda x: jax.nn.log_softmax(masked(x) / 2), FALLING)
    healthy(jax.value_and_grad(lambda x: jax.nn.softmax(masked(x))[0]), FALLING)
    healthy(lambda x, bias: (x + bias, jax.nn.softmax(x + bias)), FALLING, masked(0.0))
    healthy(lambda state: {"best": state["best"]}, {"best": jnp.inf})


def test_a_mask_that_covers_a_whole_row_is_a_fault():
    def attend(scores, keep):
        scores = jnp.where(keep, scores, -jnp.inf)
        return jax.nn.softmax(scores)  # fault

    (finding,) = blamed(attend, jnp.ones((2, 2)), jnp.array([[True, False], [False] * 2])).findings
    assert "on purpose" in finding.message and "every row" in finding.fix


def test_a_label_that_points_at_a_masked_class_is_a_fault():
    def loss(logits):
        scores = jax.nn.log_softmax(jnp.where(logits > 0, logits, -jnp.inf))
        return -scores[2:].mean()  # fault

    blamed(loss, FALLING)


def test_a_captured_array_with_a_nan():
    table = np.array([1, np.nan, 1, 1], "float32")
    blamed(lambda x: x * table, FALLING)  # fault


def test_an_unknown_primitive_is_run_as_it_is():
    mystery = jax.extend.core.Primitive("mystery")
    mystery.def_impl(lambda x: jnp.log(x))
    mystery.def_abstract_eval(lambda x: x)
    blamed(lambda x: mystery.bind(x), FALLING)  # fault
    blamed(lambda x: mystery.bind(log(x)), FALLING)
    healthy(mystery.bind, abs(FALLING))


def test_linear_algebra_callbacks_references_and_keys():
    def fn(matrix, key):
        total = jax.new_ref(jnp.zeros(2))
        total[...] += jax.pure_callback(np.abs, matrix[0], matrix[0])
        noise = jax.lax.map(jax.random.normal, jax.random.split(key))
        factor = jnp.linalg.cholesky(matrix)  # fault
        return jnp.linalg.solve(factor, total[...] + jnp.sort(noise)), key

    blamed(fn, -jnp.eye(2), jax.random.key(0))
    healthy(fn, jnp.eye(2), jax.random.key(0))


def test_static_arguments_and_the_users_own_debug_flags():
    fn = jax.jit(lambda x, n, how: log(x[:n]) if how == "log" else x, static_argnums=(1, 2))
    with jax.debug_nans(True):
        blamed(fn, FALLING, 3, "log")
        assert jax.config.jax_debug_nans
    healthy(fn, FALLING, 2, "log")


def test_a_function_that_cannot_be_traced_is_not_counted_as_passed():
    report = diagnose.find_nan(lambda x: x if x > 0 else -x, jnp.ones(()))
    assert not report.ok and not report.findings and "jax.jit" in report.skipped[0]


@pytest.mark.parametrize(
    ("fn", "advice"),
    [
        (lambda x: jnp.linalg.eigh(x)[1], "are equal"),
        (lambda x: jnp.linalg.svd(x, full_matrices=False)[0], "are equal"),
        (jnp.sqrt, "add an epsilon"),
    ],
)
def test_the_fix_for_a_bad_gradient_suits_the_function(fn, advice):
    report = diagnose.find_nan(jax.grad(lambda x: fn(x).sum()), jnp.eye(2))
    assert advice in report.findings[0].fix


def test_a_mutable_argument_is_refused_and_left_as_it_was():
    counter = jax.new_ref(jnp.zeros(2))
    with pytest.raises(TypeError, match=r"is a jax\.Ref"):
        diagnose.find_nan(lambda ref: jax.ref.addupdate(ref, ..., jnp.ones(2)), counter)
    assert not counter[...].any()
