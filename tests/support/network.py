"""Private networks for tests that start torchrun, Ray or Slurm, all of which listen or reach outside by default."""

import ipaddress
import os
import shlex
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

_UNSHARE = ["unshare", "--net", *["--map-root-user"] * (os.geteuid() != 0)]
NODE_0_ADDRESS, NODE_1_ADDRESS, INTERFACE = "10.9.0.1", "10.9.0.2", "net0"

# The second node waits until its end of the link has been moved into its namespace.
_TWO_NODES = f"""
ip link set lo up
unshare --net bash -ec '
    until ip link show {INTERFACE} >/dev/null 2>&1; do sleep 0.1; done
    ip link set lo up && ip address add {NODE_1_ADDRESS}/24 dev {INTERFACE} && ip link set {INTERFACE} up
    eval "$0"' "$2" &
until other=$(readlink /proc/$!/ns/net) && [[ $other != "$(readlink /proc/$$/ns/net)" ]]; do sleep 0.1; done
ip link add {INTERFACE} type veth peer name {INTERFACE} netns $!
ip address add {NODE_0_ADDRESS}/24 dev {INTERFACE} && ip link set {INTERFACE} up
eval "$1"
wait $!
"""


def on_loopback(*command):
    """The command, in a network that has nothing but loopback."""
    return [*_UNSHARE, "bash", "-ec", 'ip link set lo up; exec "$@"', "-", *map(str, command)]


def enter_loopback():
    """Moves this process into such a network."""
    user, group = os.geteuid(), os.getegid()
    if user != 0:
        os.unshare(os.CLONE_NEWUSER)
        for name, text in {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}.items():
            Path("/proc/self", name).write_text(text)
    os.unshare(os.CLONE_NEWNET)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def on_two_nodes(first, second):
    """Two commands, each in a network of its own, joined by one link."""
    return [*_UNSHARE, "bash", "-ec", _TWO_NODES, "-", *(shlex.join(map(str, each)) for each in (first, second))]


def network_of(pid):
    return Path(f"/proc/{pid}/ns/net").readlink()


def processes_in(network):
    found = []
    for process in psutil.process_iter():
        with suppress(OSError):  # It has ended.
            found += [process] * (network_of(process.pid) == network)
    return found


def listening_addresses(pid):
    """Of all TCP listeners in the process's network."""
    rows = [
        line.split() for name in ("tcp", "tcp6") for line in Path(f"/proc/{pid}/net/{name}").read_text().splitlines()
    ]
    packed = [bytes.fromhex(row[1].partition(":")[0]) for row in rows if row[3] == "0A"]
    addresses = [
        ipaddress.ip_address(b"".join(each[i : i + 4][::-1] for i in range(0, len(each), 4))) for each in packed
    ]
    return {getattr(address, "ipv4_mapped", None) or address for address in addresses}
