import ipaddress
import json
import socket
import subprocess
import threading
from unittest import mock

import jax
import pytest

from helpers import multihost


def resolve_to(monkeypatch, *addresses):
    found = [(0, 0, 0, "", (address, 0)) for address in addresses]
    answer = mock.Mock(return_value=found, side_effect=None if found else socket.gaierror)
    monkeypatch.setattr(socket, "getaddrinfo", answer)


@pytest.fixture
def initialize(monkeypatch):
    monkeypatch.setenv("COURSE_PROCESS", "4321,3,2")
    monkeypatch.setattr(threading, "Thread", mock.Mock())
    monkeypatch.setattr(jax.distributed, "initialize", mock.Mock())
    return jax.distributed.initialize


def test_join_names_loopback_addresses_and_detects_no_cluster(monkeypatch, initialize):
    resolve_to(monkeypatch, "127.0.1.1", "::1")
    multihost.join()
    given = initialize.call_args.kwargs
    assert given["coordinator_address"] == given["coordinator_bind_address"] == "127.0.0.1:4321"
    assert (given["num_processes"], given["process_id"]) == (3, 2)
    assert given["cluster_detection_method"] == "deactivate"


@pytest.mark.parametrize("addresses", [["192.0.2.1"], ["127.0.0.1", "2001:db8::1"], []])
def test_nothing_starts_where_gloo_could_leave_loopback(monkeypatch, initialize, addresses):
    resolve_to(monkeypatch, *addresses)
    monkeypatch.setattr(subprocess, "Popen", mock.Mock())
    for start in (multihost.join, lambda: multihost.launch(__file__)):
        with pytest.raises(RuntimeError, match="does not resolve to loopback alone"):
            start()
    initialize.assert_not_called()
    subprocess.Popen.assert_not_called()


def test_every_socket_of_a_real_run_is_on_loopback(loopback, script):
    source = """
        import contextlib, json, os, socket
        from jax.experimental import multihost_utils
        from helpers import multihost

        multihost.join()
        multihost_utils.sync_global_devices("Gloo is connected")
        found = []
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as own:
                if own.family in (socket.AF_INET, socket.AF_INET6):
                    found.append(own.getsockname()[:2])
        multihost_utils.sync_global_devices("both have looked")
        print(json.dumps(found))
    """
    for printed in multihost.launch(script(source), devices_each=1):
        found = json.loads(next(line for line in printed.splitlines() if line.startswith("[[")))
        assert len(found) >= 3  # to the coordinator, Gloo's listener, and Gloo's to the peer
        for host, _ in found:
            assert ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback, found
