import gzip
import hashlib
import http.server
import socket
import struct
import sys
import threading

import numpy as np
import pytest

from helpers import data
from helpers.data import _torchvision


def test_the_bundled_digits_have_one_fixed_stratified_split(digits):
    assert [np.bincount(part.labels).tolist() for part in digits] == [
        [n] * 10 for n in (400, 50, 50)
    ]
    assert digits.train.inputs.shape[1:] == (28, 28, 1) and digits.train.inputs.dtype == np.float32
    assert (digits.train.inputs.min(), digits.train.inputs.max()) == (0, 1)
    assert len({image.tobytes() for part in digits for image in part.inputs}) == 5000
    # The lessons' stored outputs rest on this order.
    assert hashlib.sha256(digits.test.inputs.tobytes()).hexdigest()[:12] == "4af563f14d99"


def test_the_argument_beats_the_variable_and_a_wrong_name_is_refused(monkeypatch):
    monkeypatch.setenv("COURSE_DATASET", "fashion-mnist")
    assert (data.chosen(), data.chosen("digits")) == ("fashion-mnist", "digits")
    monkeypatch.setenv("COURSE_DATASET", "cifar")
    with pytest.raises(ValueError, match="COURSE_DATASET must be one of digits, mnist"):
        data.load()


def test_a_missing_torchvision_is_one_line_that_says_what_to_install(monkeypatch, tmp_path):
    class Absent:
        def find_spec(self, name, *_):
            if name == "torchvision":
                raise ModuleNotFoundError(name=name)

    for name in [name for name in sys.modules if name.startswith("torchvision")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(sys, "meta_path", [Absent(), *sys.meta_path])
    with pytest.raises(ModuleNotFoundError, match=r"^[^\n]*pip install torchvision[^\n]*$"):
        data.load("mnist", root=tmp_path)


@pytest.fixture
def mirror(monkeypatch):
    """A server on loopback that stands in for every mirror, with a tiny MNIST of its own."""
    mnist = pytest.importorskip("torchvision").datasets.MNIST
    files = {}
    for part, count in (("train", 300), ("t10k", 20)):
        labels = np.arange(count, dtype="uint8") % 10
        pixels = np.repeat(labels * 20, 784).tobytes()
        files[f"{part}-images-idx3-ubyte"] = struct.pack(">4i", 2051, count, 28, 28) + pixels
        files[f"{part}-labels-idx1-ubyte"] = struct.pack(">2i", 2049, count) + labels.tobytes()
    archives = {f"{name}.gz": gzip.compress(content) for name, content in files.items()}
    finished = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        fault = None

        def do_GET(self):
            if self.fault == "missing":
                return self.send_error(404)
            content = archives[self.path[1:]]
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content[:9] if self.fault else content)
                finished.wait(5 if self.fault == "stalled" else 0)

        do_HEAD = do_GET

        def log_message(self, *_):
            """Keep the test's output clean."""

    def sums(contents):
        return {name: hashlib.md5(content).hexdigest() for name, content in contents.items()}

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(mnist, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
    monkeypatch.setattr(mnist, "resources", list(sums(archives).items()))
    monkeypatch.setitem(_torchvision._CHECKSUMS, "mnist", sums(files))
    yield Handler
    finished.set()
    server.shutdown()
    server.server_close()


def test_a_download_is_quiet_and_gives_the_same_form_as_the_digits(mirror, tmp_path, capsys):
    train, validation, test = data.load("mnist", root=tmp_path)
    assert (len(train), len(validation), len(test)) == (290, 10, 20)
    assert train.classes == tuple("0123456789") and train.inputs.dtype == np.float32
    np.testing.assert_allclose(train.inputs[:, 0, 0, 0], train.labels * 20 / 255, rtol=1e-6)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("fault", ["missing", "stalled", "cut short"])
def test_a_failed_download_says_what_to_do_and_can_be_retried(mirror, tmp_path, monkeypatch, fault):
    mirror.fault = fault
    with monkeypatch.context() as patch:
        patch.setattr(_torchvision, "_STALL_SECONDS", 0.5 if fault == "stalled" else 15)
        words = "timed out" if fault == "stalled" else "Could not download mnist"
        with pytest.raises(RuntimeError, match=rf"(?s){words}.*try again"):
            data.load("mnist", root=tmp_path)
    assert socket.getdefaulttimeout() is None
    mirror.fault = None
    assert len(data.load("mnist", root=tmp_path).test) == 20


def test_a_file_damaged_after_unpacking_is_named(mirror, tmp_path):
    data.load("mnist", root=tmp_path)
    file = tmp_path / "MNIST" / "raw" / "t10k-labels-idx1-ubyte"
    file.write_bytes(file.read_bytes()[:-1] + b"\0")
    with pytest.raises(RuntimeError, match="t10k-labels-idx1-ubyte is damaged.*Delete it"):
        data.load("mnist", root=tmp_path)
