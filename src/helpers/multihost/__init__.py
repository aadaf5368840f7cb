"""Run one script as several JAX processes on this machine. `train.py` is such a script."""

from helpers.multihost._launch import launch
from helpers.multihost._loopback import host_name_is_loopback, join

__all__ = ["host_name_is_loopback", "join", "launch"]
