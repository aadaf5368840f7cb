"""Diagnostics that name the line, layer or leaf at fault in your own JAX code.

A `step` is `step(state, *batch)` and returns the new state, alone or first in a tuple. A leaf's
path is its keys joined by "/". No check changes its arguments or leaves a JAX setting changed.
"""

from helpers.diagnose._checkpoint import diff_checkpoint
from helpers.diagnose._checkup import checkup
from helpers.diagnose._frozen import check_frozen
from helpers.diagnose._memory import largest_batch, memory_use
from helpers.diagnose._nan import find_nan
from helpers.diagnose._randomness import check_randomness
from helpers.diagnose._replicas import check_replicas
from helpers.diagnose._report import Finding, Report
from helpers.diagnose._resume import check_resume
from helpers.diagnose._size import program_size
from helpers.diagnose._updates import compare_updates
from helpers.diagnose._watch import watch_compiles

__all__ = [
    "Finding",
    "Report",
    "check_frozen",
    "check_randomness",
    "check_replicas",
    "check_resume",
    "checkup",
    "compare_updates",
    "diff_checkpoint",
    "find_nan",
    "largest_batch",
    "memory_use",
    "program_size",
    "watch_compiles",
]
