"""Connect the processes of one machine without opening a port to the network."""

import ipaddress
import os
import socket
import threading

import jax

# `launch` sets it to "port,number of processes,this process's number".
PLACE_VARIABLE = "COURSE_PROCESS"


def host_name_is_loopback() -> bool:
    """Whether this machine's name resolves to loopback addresses, and to no others.

    Gloo, which carries arrays between CPU processes, listens without authentication on the
    address of that name. JAX has no public setting to choose another.
    """
    try:
        found = socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)
    except socket.gaierror:
        return False
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


def require_loopback() -> None:
    if not host_name_is_loopback():
        name = socket.gethostname()
        raise RuntimeError(
            f"The host name {name!r} does not resolve to loopback alone, so Gloo could listen on "
            f"the network. Map {name} to 127.0.0.1, and to nothing else, in the hosts file."
        )


def join() -> None:
    """In a script started by `launch`, connect to the other processes. Call it before using JAX."""
    if PLACE_VARIABLE not in os.environ:
        raise RuntimeError("join() works only in a script started by helpers.multihost.launch().")
    port, count, number = map(int, os.environ[PLACE_VARIABLE].split(","))
    require_loopback()
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    jax.distributed.initialize(
        coordinator_address=f"127.0.0.1:{port}",
        coordinator_bind_address=f"127.0.0.1:{port}",  # the default is every interface
        num_processes=count,
        process_id=number,
        cluster_detection_method="deactivate",
        initialization_timeout=120,
        heartbeat_timeout_seconds=10,
    )


def _exit_with_launcher() -> None:
    """A launcher that is killed cannot clean up, but its end of our input pipe closes."""
    os.read(0, 1)
    os._exit(1)
