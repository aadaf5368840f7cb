import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import memory_cap

needs_linux = pytest.mark.skipif(not memory_cap.available(), reason="the cap needs Linux")


def table_and_total(inputs):
    table = jnp.outer(inputs["x"], inputs["x"])
    return {"table": table, "total": (inputs["x"].sum(),)}


@needs_linux
def test_a_function_that_fits_returns_its_pytree():
    x = np.arange(5, dtype=np.float32)
    result = memory_cap.run(table_and_total, {"x": x}, spare_bytes=100_000_000)
    np.testing.assert_array_equal(result["table"], np.outer(x, x))
    assert result["total"] == (10,)


@needs_linux
def test_a_function_that_does_not_fit_raises_xlas_own_error():
    x = np.ones(8000, np.float32)
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"RESOURCE_EXHAUSTED.*{8000 * 8000 * 4}"):
        memory_cap.run(table_and_total, {"x": x}, spare_bytes=100_000_000)


@needs_linux
def test_a_crashed_child_is_not_taken_for_a_result(monkeypatch):
    crashed = subprocess.CompletedProcess([], -6, b"", b"no room for a thread")
    monkeypatch.setattr(subprocess, "run", lambda *args, **options: crashed)
    with pytest.raises(RuntimeError, match="status -6:\nno room for a thread"):
        memory_cap.run(jnp.negative, 1.0, spare_bytes=1)


@needs_linux
def test_the_allowance_must_be_positive():
    with pytest.raises(ValueError, match="spare_bytes must be a positive"):
        memory_cap.run(jnp.negative, 1.0, spare_bytes=0)


def test_other_systems_are_refused_rather_than_run_without_a_cap(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert not memory_cap.available()
    with pytest.raises(RuntimeError, match="needs Linux; this is darwin"):
        memory_cap.run(jnp.negative, 1.0, spare_bytes=1)
