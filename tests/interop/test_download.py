"""A failed or stalled download is a visible skip, or an error. No test here uses the network."""

import subprocess

import pytest

from helpers import interop
from helpers.interop import _download

constants = pytest.importorskip("huggingface_hub.constants")

# Stands in for the download: it takes longer than the stall limit, but never pauses for long.
SLOW_FETCH = """
import pathlib, sys, time
repository, file, cache = sys.argv[1:]
folder = pathlib.Path(cache, "models--" + repository.replace("/", "--"))
for part in ("blobs", "refs", "snapshots/abc"):
    (folder / part).mkdir(parents=True)
print("a progress bar", file=sys.stderr)
for size in range(1, 26):
    (folder / "blobs/part").write_bytes(bytes(size))
    time.sleep(0.1)
(folder / "refs/main").write_text("abc")
(folder / "blobs/part").rename(folder / "snapshots/abc" / file)
"""


@pytest.fixture(autouse=True)
def offline_with_an_empty_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.delenv("COURSE_NO_SKIP", raising=False)


def test_offline_is_a_skip_that_says_why(capfd):
    assert interop.download_resnet18() is None
    out, err = capfd.readouterr()
    assert out.startswith("SKIPPED the pretrained weights") and "OfflineModeIsEnabled" in out
    assert err == ""


def test_no_skip_makes_it_an_error(monkeypatch):
    monkeypatch.setenv("COURSE_NO_SKIP", "1")
    monkeypatch.setattr(_download, "_FETCH", "raise SystemExit('no route')")
    with pytest.raises(ConnectionError, match=r"allows no skip.*\(no route\)"):
        interop.download_resnet18()


def test_a_stalled_download_is_stopped(monkeypatch, capsys):
    children, start = [], subprocess.Popen

    def recorded(*arguments, **options):
        children.append(start(*arguments, **options))
        return children[-1]

    monkeypatch.setattr(subprocess, "Popen", recorded)
    monkeypatch.setattr(_download, "_FETCH", "import time; time.sleep(60)")
    monkeypatch.setattr(_download, "_STALL_SECONDS", 0.3)
    assert interop.download_resnet18() is None
    assert "nothing arrived for 0.3 s" in capsys.readouterr().out
    (child,) = children
    assert child.returncode not in (None, 0)


def test_a_slow_download_finishes_quietly_and_is_not_repeated(monkeypatch, capfd):
    monkeypatch.setattr(_download, "_FETCH", SLOW_FETCH)
    monkeypatch.setattr(_download, "_STALL_SECONDS", 2.0)
    path = interop.download_resnet18()
    assert path.read_bytes() == bytes(25)
    assert capfd.readouterr() == ("", "")
    monkeypatch.setattr(_download, "_fetch", lambda *_: pytest.fail("fetched a cached file"))
    assert interop.download_resnet18() == path
