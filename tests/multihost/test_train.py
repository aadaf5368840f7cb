from unittest import mock

import jax
import numpy as np
import pytest
from flax import serialization

from helpers import multihost
from helpers.multihost import train


def test_two_processes_equal_one(loopback, tmp_path):
    printed = multihost.launch(train.__file__, tmp_path / "result")
    for number in range(2):
        assert f"process {number} has 2 of 4 devices" in printed[number]

    together = serialization.msgpack_restore((tmp_path / "result").read_bytes())
    alone = train.fit(jax.devices("cpu")[:1])
    assert alone["losses"][-1] < alone["losses"][0] - 0.5  # so there is something to equal
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), together, alone)


@pytest.mark.parametrize("number", [0, 1])
def test_on_a_slice_it_connects_first_and_only_process_0_writes(monkeypatch, tmp_path, number):
    calls = mock.Mock()
    calls.fit.return_value = {"losses": np.ones(2)}
    calls.process_index.return_value = number
    monkeypatch.setattr(jax.distributed, "initialize", calls.initialize)
    monkeypatch.setattr(jax, "process_index", calls.process_index)
    monkeypatch.setattr(train, "fit", calls.fit)

    train.main([str(tmp_path / "result"), "--tpu"])

    assert calls.mock_calls[0] == mock.call.initialize()
    calls.fit.assert_called_once_with(jax.devices())
    assert (tmp_path / "result").exists() == (number == 0)


def test_without_the_flag_or_the_launcher_it_connects_to_nothing(monkeypatch, tmp_path):
    initialize = mock.Mock()
    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    with pytest.raises(RuntimeError, match="started by helpers.multihost.launch"):
        train.main([str(tmp_path / "result")])
    initialize.assert_not_called()
