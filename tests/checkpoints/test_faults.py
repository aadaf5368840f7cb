"""A fault gives a clear message, and costs neither an earlier checkpoint nor the user's files."""

import contextlib
import errno
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

from helpers import checkpoints
from helpers.checkpoints import CheckpointError

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX limits and permissions")


def state(seed):
    return {"w": np.random.default_rng(seed).random(50_000)}


def only_step_1_is_there(directory):
    assert [path.name for path in directory.iterdir()] == ["step_00000001"]
    return (checkpoints.restore(directory, state(0))["w"] == state(1)["w"]).all()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    checkpoints.save(directory, 1, state(1), score=0.5)
    return directory


@pytest.fixture
def directory(original):
    with tempfile.TemporaryDirectory() as name:  # tmp_path's parents admit their owner alone
        yield Path(shutil.copytree(original, name, dirs_exist_ok=True))


@posix_only
def test_the_disk_fills_while_orbax_writes(directory):
    import resource

    # The kernel refuses the write, to root as to anyone, part of the way through the arrays.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(CheckpointError) as error:
            checkpoints.save(directory, 2, state(2), keep=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"step 2 in {directory}: File too large. Earlier checkpoints" in str(error.value)
    assert only_step_1_is_there(directory)
    checkpoints.save(directory, 2, state(2))
    assert checkpoints.steps(directory) == [1, 2]


@posix_only
def test_the_disk_turns_out_to_be_full_at_the_flush(directory, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(CheckpointError, match="Could not save step 2.*No space left on device"):
        checkpoints.save(directory, 2, state(2), keep=1)
    assert only_step_1_is_there(directory)


@contextlib.contextmanager
def read_only(directory):
    root = os.geteuid() == 0  # whom permissions do not bind
    directory.chmod(0o555)
    if root:
        os.seteuid(65534)
    try:
        yield
    finally:
        if root:
            os.seteuid(0)
        directory.chmod(0o700)


@posix_only
def test_an_unwritable_directory(directory):
    new = state(2)
    with read_only(directory), pytest.raises(CheckpointError, match="step 2.*Permission denied"):
        checkpoints.save(directory, 2, new, keep=1)
    assert only_step_1_is_there(directory)


def flip_a_byte(folder):
    for path in folder.rglob("*"):
        if path.is_file() and path.stat().st_size > 100_000:
            content = bytearray(path.read_bytes())
            content[len(content) // 2] ^= 1
            path.write_bytes(content)


def empty_the_arrays(folder):
    for path in (folder / "arrays").rglob("*"):
        if path.is_file():
            path.write_bytes(b"")


def edit_the_manifest(folder):
    manifest = folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace("0.25", "0.75"))


DAMAGE = {
    "one bit": flip_a_byte,
    "emptied arrays": empty_the_arrays,
    "no arrays": lambda folder: shutil.rmtree(folder / "arrays"),
    "edited manifest": edit_the_manifest,
    "garbled manifest": lambda folder: (folder / "manifest.json").write_bytes(b"\xff{"),
    "no manifest": lambda folder: (folder / "manifest.json").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damage_is_noticed_and_the_earlier_checkpoint_loads(directory, damage):
    checkpoints.save(directory, 2, state(2), score=0.25)
    damage(directory / "step_00000002")
    for step in ("latest", "best"):
        with pytest.raises(CheckpointError, match="step_00000002 is damaged"):
            checkpoints.restore(directory, state(0), step=step)
    assert (checkpoints.restore(directory, state(0), step=1)["w"] == state(1)["w"]).all()


def test_what_a_crash_left_is_ignored_and_then_cleared(directory):
    for step in (2, 3):
        left = Path(shutil.copytree(directory / "step_00000001", directory / f"step_{step:08d}"))
        (left / "manifest.json").rename(left / "manifest.unfinished")
    assert checkpoints.steps(directory) == [1]
    checkpoints.save(directory, 2, state(2))
    assert sorted(path.name for path in directory.iterdir()) == ["step_00000001", "step_00000002"]
    assert (checkpoints.restore(directory, state(0))["w"] == state(2)["w"]).all()


def test_the_users_own_files_are_never_deleted(directory):
    names = ["notes.txt", "1/plot.png", "step_1/a", "step_00000000/a", "step_00000001/notes~"]
    names += ["step_00000003", "mine.orbax-checkpoint-tmp/a", "step_00000001.backup/arrays/a"]
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(name)
    checkpoints.save(directory, 2, state(2), score=0.1, keep=1)
    assert checkpoints.steps(directory) == [2]
    assert [(directory / name).read_text() for name in names] == names
