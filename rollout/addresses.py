"""Addresses and ports of this machine."""

import ipaddress
import os
import resource
import socket
from contextlib import suppress

LOOPBACK = "127.0.0.1"
_reservations: list[socket.socket] = []


def address_towards(host: str) -> str:
    """This machine's address on the interface that reaches `host`. No packet is sent."""
    family, kind, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return probe.getsockname()[0]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_listening(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=60).close()
    except OSError:
        return False
    return True


def listen(host: str, port: int = 0) -> socket.socket:
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def free_port(host: str) -> int:
    """Reserves a port for another process to listen on, for as long as this process lives.

    A socket stays bound to the port without listening, so the system does not hand it out again. A server can still
    bind the port by its number, if it sets SO_REUSEADDR.
    """
    reservation = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((host, 0))
    _reservations.append(reservation)
    return reservation.getsockname()[1]


def allow_many_connections() -> None:
    """Each response or episode in flight holds a socket, and the usual soft limit on open files is only 1024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def bypass_proxy(*hosts: str) -> None:
    """Adds these hosts to `no_proxy`, so that this process and its children reach them without a proxy."""
    lower = os.environ.get("no_proxy", "")
    upper = os.environ.get("NO_PROXY", "")
    # Libraries differ in which spelling they prefer, and in whether they read the other.
    for name, listed in (("no_proxy", lower or upper), ("NO_PROXY", upper or lower)):
        entries = [entry.strip() for entry in listed.split(",") if entry.strip()]
        if entries != ["*"]:  # "*" means every host only when it stands alone.
            entries += [host for host in hosts if host not in entries]
        os.environ[name] = ",".join(entries)


def url_of(host: str, port: int, scheme: str = "http") -> str:
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
