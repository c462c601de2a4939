"""Addresses and ports of this machine."""

import ipaddress
import random
import socket

LOOPBACK = "127.0.0.1"
# Below the ports that the system hands to outgoing connections, one of which could take ours before it is bound.
_PORTS = range(20000, 30000)
_handed_out: set[int] = set()


def address_towards(host: str) -> str:
    """This machine's address, as `host` sees it. No packet is sent."""
    family, kind, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen(host: str, port: int = 0) -> socket.socket:
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def free_port(host: str) -> int:
    """A port for another process to bind."""
    reason = None
    for port in random.SystemRandom().sample(sorted(set(_PORTS) - _handed_out), 100):
        try:
            listen(host, port).close()
        except OSError as error:
            reason = error
        else:
            _handed_out.add(port)
            return port
    raise OSError(f"found no free port on {host}: {reason}")


def url_of(host: str, port: int, scheme: str = "http") -> str:
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
