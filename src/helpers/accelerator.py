"""Get a kernel ready for this machine's NVIDIA card, if it has one. The set-up cell calls this.

Nothing here imports JAX, which lessons must be free to configure before it starts.
"""

import os
import subprocess
import sys


def prepare() -> None:
    """Let several kernels share a card, and say once if JAX cannot use the card that is there."""
    # By default the first kernel takes three quarters of the card's memory, and the second fails.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    # Whoever sets JAX_PLATFORMS has chosen, and once JAX is imported it gives its own warning.
    if os.environ.get("JAX_PLATFORMS") or "jax" in sys.modules:
        return
    card = _nvidia_card()
    if card and _backend() == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"  # or JAX would say it again, and so would a rerun
        print(f"This machine has an {card}, but JAX is on the CPU. Every lesson works there.")
        print(_advice())


def _output(*command: str) -> str:
    """What `command` prints, or nothing if it fails."""
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return ""


def _nvidia_card() -> str | None:
    names = _output("nvidia-smi", "--query-gpu=name", "--format=csv,noheader")
    return next((f"NVIDIA {n.removeprefix('NVIDIA ')}" for n in names.splitlines() if n), None)


def _backend() -> str:
    return _output(sys.executable, "-c", "import jax; print(jax.default_backend())").strip()


def _advice() -> str:
    if sys.platform != "linux":
        return "JAX uses NVIDIA cards on Linux only, which includes WSL 2 on Windows."
    return (
        "To use the card, start the course with `make lab ACCELERATOR=cuda`. "
        "docs/install.md has other routes, and what to check if that does not help."
    )
