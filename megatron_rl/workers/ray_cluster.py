"""Starts Ray, or connects to it, without the calls to the outside that Ray makes by default."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import psutil

from megatron_rl.utils.cores import usable_cores
from megatron_rl.utils.errors import ConfigError
from megatron_rl.utils.extras import require
from megatron_rl.utils.lifetime import end_with_this_process
from rollout.addresses import LOOPBACK


def require_ray() -> None:
    require("ray", "launcher.name=ray")


@contextmanager
def without_api_server() -> Iterator[None]:
    """Ray starts that process even with no dashboard and no usage statistics, and it queries cloud metadata hosts."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with mock.patch("ray._private.services.start_api_server", return_value=("", None)):
        yield


def connect_to_ray(address: str | None) -> None:
    """With no address, start a private cluster on loopback. It ends with this process."""
    require_ray()
    if address is None:
        # Read when Ray is imported. Without it, Ray swaps loopback for an address that faces outward.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        os.environ.setdefault("RAY_AUTH_MODE", "token")
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    import ray

    if address is None:
        local = {"num_cpus": usable_cores(), "include_dashboard": False, "_node_ip_address": LOOPBACK}
        earlier = set(psutil.Process().children(recursive=True))
        with without_api_server():
            ray.init("local", logging_level=logging.ERROR, **local)
        # Ray's agents would outlive a killed driver.
        end_with_this_process(set(psutil.Process().children(recursive=True)) - earlier)
        return
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise ConfigError(f"launcher.address: cannot join the Ray cluster at {address}: {error}") from None
