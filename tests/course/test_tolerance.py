"""Which differences from a stored output count."""

import pytest

from lesson_checks.outputs import Variation, reconcile


def same(new, stored, *variations):
    return reconcile(new, stored, list(variations)) == stored


@pytest.mark.parametrize(
    ("new", "stored"),
    [
        ("93.4%", "93.1%"),
        ("loss 0.13", "loss 0.12"),
        ("1.6e-08", "1.5e-08"),
        ("1,003.0 MB", "1,000.0 MB"),
    ],
)
def test_rounding_is_tolerated(new, stored):
    assert same(new, stored)


@pytest.mark.parametrize(
    ("new", "stored"),
    [
        ("93.7%", "93.1%"),
        ("loss 0.14", "loss 0.12"),
        ("rate 0.1", "rate 0.0"),
        ("rate 0.002", "rate 0.001"),
        ("-0.25", "0.25"),
        ("1.5e-07", "1.5e-08"),
        ("nan", "0.25"),
        ("1001 equations", "1000 equations"),
        ("float16", "float32"),
        ("jax 0.11.2", "jax 0.10.2"),
        ("Exercise 03.2", "Exercise 03.1"),
        ("rises to 0.25", "falls to 0.25"),
        ("0.25 0.25", "0.25"),
    ],
)
def test_anything_else_is_not(new, stored):
    assert not same(new, stored)


def test_a_mark_frees_its_own_value_alone():
    seconds = Variation("took {} s")
    assert same("took 12.5 s, 3 compiles", "took 0.2 s, 3 compiles", seconds)
    assert not same("took 12.5 s, 4 compiles", "took 0.2 s, 3 compiles", seconds)
    assert not same("took 12.5 ms, 3 compiles", "took 0.2 s, 3 compiles", seconds)


@pytest.mark.parametrize("limit", [{"by": 20}, {"factor": 1.2}])
def test_a_mark_holds_a_value_within_its_limit(limit):
    size = Variation("{} MB", **limit)
    assert same("119 MB", "100 MB", size)
    assert not same("121 MB", "100 MB", size)
    assert not same("-100 MB", "100 MB", size)


def test_the_rest_of_an_output_can_be_freed_but_not_what_precedes_it():
    sample = Variation("sample:{rest}")
    assert same("loss 2\nsample: to be\nor not", "loss 2\nsample: alas", sample)
    assert not same("loss 3\nsample: alas", "loss 2\nsample: alas", sample)
