import textwrap

import pytest

from helpers import multihost


@pytest.fixture
def loopback():
    if not multihost.host_name_is_loopback():
        pytest.skip("this machine's name does not resolve to loopback alone")


@pytest.fixture
def script(tmp_path):
    def write(source):
        path = tmp_path / "script.py"
        path.write_text(textwrap.dedent(source))
        return path

    return write
