"""Starts a private Ray cluster or connects to a running one, without Ray's default requests to outside hosts."""

import inspect
import logging
import os
import secrets
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import psutil

from megatron_rl.utils.cores import usable_cores
from megatron_rl.utils.errors import ConfigError
from megatron_rl.utils.extras import require
from megatron_rl.utils.lifetime import end_guarded, end_with_this_process
from megatron_rl.utils.signals import children_outlast_stop_signals
from rollout.addresses import LOOPBACK

_log = logging.getLogger(__name__)
_CHECKED_RAY = "2.60"
"""The release of Ray whose private code `without_api_server` was written for."""


def require_ray() -> None:
    require("ray", "launcher.name=ray")


@contextmanager
def without_api_server() -> Iterator[None]:
    """Patches Ray so that a head node started in this context has no API server process.

    Ray starts that process even with the dashboard and usage statistics off, and it then queries the metadata hosts
    of AWS, Azure and GCP. No public option prevents it, so this replaces a private function.
    """
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    from ray import __version__ as version
    from ray._private import node, services

    if not hasattr(services, "start_api_server") or "services.start_api_server(" not in inspect.getsource(node):
        raise ConfigError(
            f"Ray {version} starts its API server in a way that megatron-rl cannot turn off, and that server may query "
            f"cloud metadata hosts. Install ray=={_CHECKED_RAY}.*, or start Ray yourself and set launcher.address"
        )
    if not version.startswith(f"{_CHECKED_RAY}."):
        _log.warning(f"megatron-rl turns off Ray's API server with a patch made for Ray {_CHECKED_RAY}, not {version}.")
    with mock.patch.object(services, "start_api_server", return_value=("", None)):
        yield


def connect_to_ray(address: str | None) -> None:
    """Joins the cluster at `address`. With no address, starts a private one on loopback that ends with this process."""
    require_ray()
    if address is None:
        # Ray reads this when it is imported. Without it, Ray replaces loopback with an external address.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        os.environ.setdefault("RAY_AUTH_MODE", "token")
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    import ray

    if address is None:
        earlier = set(psutil.Process().children(recursive=True))
        with without_api_server(), children_outlast_stop_signals():
            ray.init(
                "local",
                num_cpus=usable_cores(),
                include_dashboard=False,
                logging_level=logging.ERROR,
                _node_ip_address=LOOPBACK,
            )
        # Ray's agents would outlive a killed driver.
        end_with_this_process(set(psutil.Process().children(recursive=True)) - earlier)
        return
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise ConfigError(f"launcher.address: cannot join the Ray cluster at {address}: {error}") from None


def disconnect_from_ray() -> None:
    """Also ends a private cluster. SIGTERM is blocked there, so Ray would wait a second in vain for each process."""
    import ray

    with mock.patch.object(subprocess.Popen, "terminate", subprocess.Popen.kill):
        ray.shutdown()
    end_guarded()  # Or each restart of the ranks would leave Ray's agents and their guard.
