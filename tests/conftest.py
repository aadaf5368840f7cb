import pytest

from helpers import data, runtime

# Before any test starts JAX. It sets this process alone: the lessons' kernels keep one device.
runtime.several_devices(4)


@pytest.fixture(scope="session")
def digits():
    return data.load("digits")
