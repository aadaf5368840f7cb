import sys

import pytest

from helpers import extras


def test_a_missing_package_gets_one_command_and_no_traceback(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    with pytest.raises(ImportError) as raised:
        extras.require("torch", "torch")
    (shown,) = raised.value._render_traceback_()
    assert "`%pip install torch torchvision" in shown


def test_a_broken_package_keeps_its_own_error(tmp_path, monkeypatch):
    (tmp_path / "half_installed.py").write_text("import its_missing_part")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="No module named 'its_missing_part'"):
        extras.require("half_installed", "torch")


def test_a_pinned_package_is_named_once_with_its_pin(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    with pytest.raises(ImportError, match="pip install jax2onnx==0.13.0 onnxruntime`"):
        extras.require("jax2onnx", "onnx")
