import subprocess
import sys

import jax

from helpers import runtime


def test_says_that_simulated_devices_are_simulated():
    assert runtime.describe(runtime.several_devices()) == "4 simulated CPU devices"
    assert runtime.describe(jax.devices()[:1]) == "1 CPU device"


def test_asking_too_late_says_to_restart():
    code = "import jax; from helpers import runtime; jax.devices(); runtime.several_devices()"
    done = subprocess.run(
        [sys.executable, "-c", code], env=runtime.cpu_environment(), capture_output=True, text=True
    )
    assert "Restart the kernel" in done.stderr


def test_real_devices_come_first_and_one_chip_is_not_several(monkeypatch):
    cpus = jax.local_devices()
    for chips, expected in ((["chip"] * 8, ["chip"] * 8), (["chip"], cpus)):
        monkeypatch.setattr(
            jax, "local_devices", lambda backend=None, c=chips: cpus if backend else c
        )
        assert runtime.several_devices() == expected


KEEPING = """
import platform, resource
from helpers import runtime

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bytearray(64_000_000)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

before = [faults() for _ in range(2)]
assert runtime.keep_freed_memory() == (platform.libc_ver()[0] == "glibc")
after = [faults() for _ in range(2)]
assert not runtime.keep_freed_memory() or after[1] < before[1] / 10, (before, after)
"""


def test_keep_freed_memory_stops_the_page_faults():
    subprocess.run([sys.executable, "-c", KEEPING], check=True)
