"""Make a Colab or Kaggle runtime fit for the course. Each lesson's set-up cell calls `prepare`.

Nothing here imports JAX: a package cannot be replaced once it is imported, and lessons must be
free to configure JAX before it starts.
"""

import os
import subprocess
import sys
from importlib import metadata

from packaging.requirements import Requirement

# The older pin: the newer one would bring a new NumPy, and with it a restart of the session.
_TESTED_JAX = "0.10.2"
_PROBE = "import jax; print(jax.__version__, jax.default_backend(), jax.device_count())"


def prepare() -> None:
    """Install what the course needs, and say what JAX finds. It is safe to run again."""
    before = _versions()
    _install(before)
    changed = {
        name for name, version in _versions().items() if before.get(name, version) != version
    }
    if loaded := _imported(changed):
        raise RuntimeError(
            f"Upgraded {', '.join(loaded)}, which this session had already imported. "
            "Restart the session (Runtime > Restart session) and run this cell again."
        )

    version, backend, count = _probe()
    print(f"JAX {version} on {backend.upper()}, {count} device{'' if count == '1' else 's'}")
    if backend == "cpu" and _is_tpu_runtime(before):
        print(
            "Warning: this is a TPU runtime, but JAX fell back to the CPU. Either libtpu does not "
            "match jax or another process holds the TPU. Delete the runtime and start a new one."
        )


def _versions() -> dict[str, str]:
    # In reverse, so that of two copies the one that Python imports wins.
    return {d.name.lower(): d.version for d in reversed(list(metadata.distributions())) if d.name}


def _is_tpu_runtime(installed: dict[str, str]) -> bool:
    has_library = any(name.startswith("libtpu") for name in installed)
    return has_library or "TPU_ACCELERATOR_TYPE" in os.environ


def _install(installed: dict[str, str]) -> None:
    needed = [Requirement(line) for line in metadata.requires("jax-training-course") or []]
    needed = [requirement for requirement in needed if requirement.marker is None]
    supported = next(requirement.specifier for requirement in needed if requirement.name == "jax")
    if "jax" in installed and supported.contains(installed["jax"], prereleases=True):
        # The runtime's libtpu or CUDA plug-in matches this jax, so it must not move.
        jax = [f"{name}=={installed[name]}" for name in ("jax", "jaxlib")]
    else:
        plugins = [
            f"[{cuda}]" for cuda in ("cuda12", "cuda13") if f"jax-{cuda}-plugin" in installed
        ]
        extra = "[tpu]" if _is_tpu_runtime(installed) else "".join(plugins[:1])
        jax = [f"jax{extra}=={_TESTED_JAX}"]
    # A Flax that is older than its jax can import and still fail at the first model.
    _pip("--upgrade", "flax", *jax)
    _pip(*map(str, needed), *jax)


def _pip(*arguments: str) -> None:
    command = [sys.executable, "-m", "pip", "install", "--quiet", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(
            f"pip could not install {' '.join(arguments)}. On Kaggle, turn the internet on in the "
            f"notebook's settings.\n{done.stderr[-2000:]}"
        )


def _imported(distributions: set[str]) -> list[str]:
    """Those of `distributions` that have a module loaded in this process."""
    loaded = {getattr(module, "__file__", None) for module in list(sys.modules.values())}
    return [
        name
        for name in sorted(distributions)
        if any(str(file.locate()) in loaded for file in metadata.files(name) or [])
    ]


def _probe() -> list[str]:
    if jax := sys.modules.get("jax"):  # then this process may hold the TPU, and no other can
        return [jax.__version__, jax.default_backend(), str(jax.device_count())]
    done = subprocess.run(
        [sys.executable, "-c", _PROBE], capture_output=True, text=True, timeout=300
    )
    if done.returncode:
        raise RuntimeError(
            f"JAX cannot start. Delete the runtime and start a new one.\n{done.stderr[-2000:]}"
        )
    return done.stdout.split()[-3:]
