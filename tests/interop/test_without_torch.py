"""The package imports, and reads NumPy weights, where torch is not installed."""

import subprocess
import sys

from helpers import runtime

PROGRAM = """
import sys
import numpy as np
from helpers import interop

weight = np.arange(6, dtype="float32").reshape(2, 3)
variables = interop.from_torch({"weight": weight}, {"params": {"kernel": np.zeros((3, 2))}})
assert np.array_equal(variables["params"]["kernel"], weight.T)
assert not {"torch", "huggingface_hub", "matplotlib"} & set(sys.modules)

sys.modules["torch"] = None
try:
    interop.to_torch(variables, {"weight": weight})
except ModuleNotFoundError as error:
    print(error)
"""


def test_only_making_tensors_needs_torch():
    command, environment = [sys.executable, "-c", PROGRAM], runtime.cpu_environment()
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.stdout.startswith("This needs torch: run"), result.stderr
