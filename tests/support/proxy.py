"""Runs a command with proxy variables that name a listener on loopback, and fails if the listener gets anything.

python -m tests.support.proxy VARIABLE[,VARIABLE...] COMMAND...
"""

import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress


@contextmanager
def idle_proxy(variables):
    """Yields the environment for a process, and the first bytes of each connection that reaches the proxy."""
    received = []

    def listen():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    received.append(connection.recv(200))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=listen, daemon=True).start()
        without = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        proxy = dict.fromkeys(variables, f"http://127.0.0.1:{listener.getsockname()[1]}")
        yield without | proxy | {"NO_PROXY": "mirror.example"}, received


def behind_proxy(variables, *command):
    return [sys.executable, "-m", "tests.support.proxy", ",".join(variables), *command]


if __name__ == "__main__":
    with idle_proxy(sys.argv[1].split(",")) as (environment, received):
        code = subprocess.run(sys.argv[2:], env=environment).returncode
    sys.exit(f"the proxy received {received}" if received else code)
