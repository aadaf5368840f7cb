"""check_learning leaves healthy steps alone. benchmarks/learning.py gives each its full run."""

import pytest
from corpus import HEALTHY, SAMPLE

from helpers import diagnose


@pytest.mark.parametrize("name", [*HEALTHY][SAMPLE])
def test_a_healthy_step_gets_no_finding(name):
    steps = 200 if "accumulation" in name else 40
    diagnose.check_learning(*HEALTHY[name](), steps=steps, seconds=600).raise_if_failed()
