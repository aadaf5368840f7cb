"""Which devices a lesson runs on, and how its process is set up."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Sequence
from typing import Any

import jax

_SIMULATED = 4
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h


def several_devices(at_least: int = 2) -> list[Any]:
    """This machine's accelerators if it has `at_least` of them, else simulated CPU devices.

    Call it before the first JAX operation: the number of CPU devices is fixed when JAX starts.
    It simulates four, unless `at_least` or the variable JAX_NUM_CPU_DEVICES asks for more.
    Wait for each step's result in a loop on them: when simulated devices outnumber the cores,
    the collectives of several queued steps can deadlock.
    """
    if jax.config.jax_num_cpu_devices < at_least:  # type: ignore[attr-defined]
        with contextlib.suppress(RuntimeError):  # JAX has started: see what it has
            jax.config.update("jax_num_cpu_devices", max(at_least, _SIMULATED))

    for devices in (jax.local_devices(), jax.local_devices(backend="cpu")):
        if len(devices) >= at_least:
            return devices
    raise RuntimeError(
        f"JAX has already started with fewer than {at_least} devices, and cannot add any. "
        "Restart the kernel and call several_devices() before any other JAX operation."
    )


def describe(devices: Sequence[Any] | None = None) -> str:
    """Say in a few words what `devices` are (by default, all), and whether they are real."""
    devices = jax.devices() if devices is None else devices
    count, first = len(devices), devices[0]
    kind = first.device_kind
    if first.platform == "cpu":
        kind = "CPU" if count == 1 else "simulated CPU"
    return f"{count} {kind} device{'s' if count > 1 else ''}"


def cpu_environment(**variables: str) -> dict[str, str]:
    """Environment for a child process that stays on one CPU device, plus `variables`.

    A TPU belongs to one process, and a second process would find a GPU's memory taken.
    """
    return {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", **variables}


def keep_freed_memory() -> bool:
    """Have this process reuse large blocks of memory, and say whether that could be arranged.

    glibc gives a freed block of over 32 MB back to Linux, so a step on the CPU gets its
    temporaries as new pages every time. After this call, the process does not shrink until it ends.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    return bool(mallopt(_M_MMAP_MAX, 0) and mallopt(_M_TRIM_THRESHOLD, 2**31 - 1))
