"""Run lessons in a new environment outside the checkout, without torch.

colab: Colab's package versions, and the wheel uploaded beside the notebooks for the set-up cell.
wheel, git: the core lessons, after `pip install` of the wheel or of this repository's last commit.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# Colab has imported these before a learner's first cell, so an upgrade of one needs a restart.
COLAB_STARTUP = """
import sys, types
import matplotlib, numpy
sys.modules["google.colab"] = types.ModuleType("google.colab")
sys.modules["google.colab"].output = types.ModuleType("output")  # JAX imports it on Colab
"""


class Sandbox:
    def __init__(self, folder: Path) -> None:
        self.folder, self.python = folder, folder / "venv" / "bin" / "python"
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)

    def run(self, *arguments: object, **variables: str) -> None:
        command = [self.python, *map(str, arguments)]
        variables["PYDEVD_DISABLE_FILE_VALIDATION"] = "1"  # an old ipykernel's start-up warning
        subprocess.run(command, cwd=self.folder, env=os.environ | variables, check=True)

    def install(self, *arguments: object) -> None:
        self.run("-m", "pip", "install", "--quiet", *arguments)

    def version(self, package: str) -> str:
        code = f"import importlib.metadata as m; print(m.version({package!r}))"
        return subprocess.check_output([self.python, "-c", code], text=True).strip()

    def copy_lessons(self, pattern: str) -> list[str]:
        paths = sorted((ROOT / "notebooks").glob(f"{pattern}_*.ipynb"))
        return [shutil.copy(path, self.folder) for path in paths if "pytorch" not in path.name]


def on_colab(sandbox: Sandbox, wheel: Path, jax: str | None, pattern: str) -> None:
    packages = (ROOT / "scripts" / "colab-packages.txt").read_text("utf-8").splitlines()
    if jax:
        packages = [p for p in packages if not p.startswith("jax")] + [
            f"jax=={jax}",
            f"jaxlib=={jax}",
        ]
    (sandbox.folder / "packages.txt").write_text("\n".join(packages), "utf-8")
    sandbox.install("-r", "packages.txt", "nbclient")
    shutil.copy(wheel, sandbox.folder)
    (sandbox.folder / "startup.py").write_text(COLAB_STARTUP, "utf-8")
    before = sandbox.version("jax"), sandbox.version("flax")
    print(
        "Lesson 11 needs torch, and is left out.\nStarting from jax {}, flax {}".format(*before),
        flush=True,
    )

    first, *rest = sandbox.copy_lessons(pattern)
    runner = ROOT / "scripts" / "run_lessons.py", "--startup", "startup.py"
    sandbox.run(*runner, "--twice", first, COLAB_RELEASE_TAG="stand-in")  # alone: it installs
    after = sandbox.version("jax"), sandbox.version("flax")
    print("The set-up cell left jax {}, flax {}".format(*after), flush=True)
    if not jax and after[0] != before[0]:
        sys.exit("The set-up cell moved a supported jax, which would part it from libtpu.")
    if rest:
        sandbox.run(*runner, *rest, COLAB_RELEASE_TAG="stand-in")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("where", choices=["colab", "wheel", "git"])
    parser.add_argument("--jax", help="start Colab from this version, such as 0.7.2")
    parser.add_argument("--lessons", help="a glob for their numbers, such as '0[12]'")
    options = parser.parse_args()
    wheel = max((ROOT / "dist").glob("jax_training_course-*.whl"), key=os.path.getmtime)
    with tempfile.TemporaryDirectory() as folder:
        sandbox = Sandbox(Path(folder))
        if options.where == "colab":
            on_colab(sandbox, wheel, options.jax, options.lessons or "[0-9][0-9]")
        else:
            source = wheel if options.where == "wheel" else f"git+{ROOT.as_uri()}"
            sandbox.install(source, "nbclient", "ipykernel")
            lessons = sandbox.copy_lessons(options.lessons or "0[1-7]")
            sandbox.run(ROOT / "scripts" / "run_lessons.py", *lessons)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
