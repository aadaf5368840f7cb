import subprocess
import sys

import course

COMPARE = """
import runpy, sys
import jax, numpy as np

runpy.run_path(sys.argv[1])
a, b = np.random.default_rng(0).normal(size=(2, 256, 256)).astype("float32")
assert np.abs(jax.jit(jax.numpy.dot)(a, b) - a @ b).max() > 0.1
with jax.default_matmul_precision("highest"):
    assert np.abs(jax.jit(jax.numpy.dot)(a, b) - a @ b).max() < 1e-3
"""


def test_the_emulation_rounds_products_unless_they_ask_for_precision():
    script = course.ROOT / "scripts" / "bfloat16_products.py"
    subprocess.run([sys.executable, "-c", COMPARE, script], check=True)
