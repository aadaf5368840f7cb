"""`prepare` against a pretend pip. `make test-colab` runs it against the real one."""

import sys

import pytest

import course
from helpers import hosted

COLAB = {"jax": "0.11.2", "jaxlib": "0.11.2", "flax": "0.11.2", "libtpu": "0.0.50"}


@pytest.fixture
def prepare(monkeypatch):
    def run(installed, *, backend="tpu", upgrades=()):
        installed, commands = dict(installed), []

        def pip(*arguments):
            commands.append(arguments)
            installed.update(upgrades)

        monkeypatch.delenv("TPU_ACCELERATOR_TYPE", raising=False)
        monkeypatch.setattr(hosted, "_versions", lambda: dict(installed))
        monkeypatch.setattr(hosted, "_pip", pip)
        monkeypatch.setattr(hosted, "_probe", lambda: [installed["jax"], backend, "1"])
        hosted.prepare()
        return commands

    return run


def test_a_supported_jax_is_held_while_flax_is_upgraded(prepare, capsys):
    commands = prepare(COLAB)
    assert commands[0][:2] == ("--upgrade", "flax")
    assert all({"jax==0.11.2", "jaxlib==0.11.2"} <= set(command) for command in commands)
    assert not any("torch" in word for command in commands for word in command)
    assert capsys.readouterr().out == "JAX 0.11.2 on TPU, 1 device\n"


@pytest.mark.parametrize(
    ("beside", "extra"), [("libtpu", "[tpu]"), ("jax-cuda12-plugin", "[cuda12]"), ("numpy", "")]
)
def test_an_old_jax_moves_together_with_its_plug_in(prepare, beside, extra):
    commands = prepare({"jax": "0.7.2", "jaxlib": "0.7.2", beside: "1"})
    assert all(f"jax{extra}=={hosted._TESTED_JAX}" in command for command in commands)
    assert f"jax=={hosted._TESTED_JAX};" in (course.ROOT / "requirements.txt").read_text()


def test_a_tpu_runtime_that_fell_back_to_the_cpu_is_warned_of(prepare, capsys):
    prepare(COLAB, backend="cpu")
    assert "fell back to the CPU" in capsys.readouterr().out
    prepare({"jax": "0.11.2", "jaxlib": "0.11.2"}, backend="cpu")
    assert "Warning" not in capsys.readouterr().out


def test_upgrading_a_package_that_is_already_imported_asks_for_a_restart(prepare):
    assert "numpy" in sys.modules
    with pytest.raises(RuntimeError, match="Upgraded numpy.*Restart the session"):
        prepare({**COLAB, "numpy": "1"}, upgrades={"numpy": "2"})


def test_the_set_up_cell_asks_for_the_wheel_when_it_has_nothing_to_install(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLAB_RELEASE_TAG", "stand-in")
    lines = course.SETUP_CELL.read_text("utf-8").splitlines()
    source = "\n".join(
        'COURSE_URL = ""' if line.startswith("COURSE_URL") else line for line in lines
    )
    with pytest.raises(FileNotFoundError, match="make colab"):
        exec(source, {})
