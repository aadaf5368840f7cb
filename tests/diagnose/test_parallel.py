import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import jax_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from helpers import diagnose

MESH = Mesh(np.array(jax.devices()), ("d",))
PARAMS = {"w": jnp.array([1.0, -2.0]), "b": jnp.array(3.0)}
X = np.random.default_rng(0).normal(size=(16, 2)).astype("float32")


def loss(params, x):
    return jnp.mean((x @ params["w"] + params["b"]) ** 2)


def sgd(params, grads):
    return jax.tree.map(lambda p, g: p - 1e-3 * g, params, grads)


def pmapped(sync):
    step = jax.pmap(lambda p, x: sgd(p, sync(jax.grad(loss)(p, x))), "d")
    return step(jax_utils.replicate(PARAMS), X.reshape(4, 4, 2))


def sharded(sync, **options):
    def body(p, x):
        return sgd(p, sync(jax.grad(loss)(p, x)))

    return jax.jit(
        jax.shard_map(body, mesh=MESH, in_specs=(P(), P("d")), out_specs=P(), **options)
    )(PARAMS, X)


def mean(grads):
    return jax.lax.pmean(grads, "d")


def compare(actual):
    return diagnose.compare_updates(PARAMS, sgd(PARAMS, jax.grad(loss)(PARAMS, X)), actual)


@pytest.mark.parametrize("parallel", [pmapped, lambda sync: sharded(sync, check_vma=False)])
def test_a_missing_pmean(parallel, found):
    drifted = parallel(lambda grads: grads)
    assert found(diagnose.check_replicas(drifted)) == [("replica-drift", n) for n in "bw"]
    assert not compare(drifted).ok
    assert diagnose.check_replicas(parallel(mean)).ok and compare(parallel(mean)).ok


def test_keys_may_differ_and_shards_are_no_replicas():
    assert diagnose.check_replicas(
        {**pmapped(mean), "key": jax.random.split(jax.random.key(0), 4)}
    ).ok
    specs = {"split": P("d"), "whole": P()}
    assert diagnose.check_replicas(
        {k: jax.device_put(X[:4], NamedSharding(MESH, s)) for k, s in specs.items()}
    ).ok


def test_a_tree_with_no_replicas_is_not_counted_as_passed():
    assert diagnose.check_replicas(PARAMS).skipped


@pytest.mark.parametrize(
    ("actual", "factor"),
    [
        (lambda: sharded(mean), 4),
        (lambda: pmapped(lambda g: jax.lax.psum(g, "d")), 4),
        (lambda: pmapped(lambda g: jax.tree.map(lambda x: x / 4, mean(g))), 0.25),
    ],
)
def test_a_constant_factor(actual, factor):
    report = compare(actual())
    assert report.facts["factor"] == pytest.approx(factor, rel=1e-3)
    assert f"{factor}x" in report.summary


@pytest.mark.parametrize(("factor", "advice"), [(0, "Return the new state"), (-1, "the sign")])
def test_an_update_that_is_missing_or_reversed_is_not_put_down_to_the_devices(factor, advice):
    before, update = jnp.ones(3), jnp.arange(3.0)
    (finding,) = diagnose.compare_updates(
        before, before + update, before + factor * update
    ).findings
    assert advice in finding.fix


def test_a_mean_of_unequal_means():
    weights = jnp.array([2.5, 0.5, 0.5, 0.5])
    biased = pmapped(
        lambda g: mean(jax.tree.map(lambda x: x * weights[jax.lax.axis_index("d")], g))
    )
    assert diagnose.check_replicas(biased).ok
    report = compare(biased)
    assert "factor" not in report.facts and "different-update" in {f.kind for f in report.findings}


def test_no_update_proves_nothing_and_other_trees_are_refused():
    assert diagnose.compare_updates(PARAMS, PARAMS, PARAMS).skipped
    with pytest.raises(ValueError, match="'b' is in one only"):
        compare({"w": PARAMS["w"]})
    with pytest.raises(ValueError, match="w must have one shape"):
        compare({**PARAMS, "w": jnp.ones(3)})


def test_a_nan_is_never_agreement():
    assert compare(jax.tree.map(lambda x: x * jnp.nan, PARAMS)).findings


def test_checkup_on_a_pmapped_step():
    def check(sync):
        step = jax.pmap(lambda p, x: sgd(p, sync(jax.grad(loss)(p, x))), "d")
        state = jax_utils.replicate(jax.tree.map(np.asarray, PARAMS))
        return diagnose.checkup(step, state, X.reshape(4, 4, 2))

    assert {finding.kind for finding in check(lambda g: g).findings} == {"replica-drift"}
    check(mean).raise_if_failed()


def averaged_loss_step(params, x):
    return sgd(params, jax.grad(lambda p: mean(loss(p, x)))(params))


def half_precision_step(params, x):
    def in_bfloat16(p):
        return loss(*jax.tree.map(lambda a: a.astype(jnp.bfloat16), (p, x))).astype(jnp.float32)

    return sgd(params, jax.grad(in_bfloat16)(params))


@pytest.mark.parametrize(
    ("step", "spec"),
    [
        (jax.shard_map(averaged_loss_step, mesh=MESH, in_specs=(P(), P("d")), out_specs=P()), P()),
        (half_precision_step, P()),
        (half_precision_step, P("d")),
    ],
    ids=["shard_map", "data parallel", "sharded weights"],
)
def test_healthy_steps_on_a_mesh_get_no_finding(step, spec):
    params = {"w": np.arange(8, dtype="float32"), "b": np.float32(1)}
    params = jax.device_put(params, {"w": NamedSharding(MESH, spec), "b": NamedSharding(MESH, P())})
    x = jax.device_put(np.tile(X, 4), NamedSharding(MESH, P("d")))
    diagnose.checkup(jax.jit(step), params, x).raise_if_failed()
    diagnose.find_nan(jax.jit(step), params, x).raise_if_failed()
