"""The patch that keeps Ray's API server from starting. No test here starts Ray."""

import sys

import pytest

from tests.support.harness import run

ENTER_THE_PATCH = """
from megatron_rl.utils.errors import reporting_errors
from megatron_rl.workers.ray_cluster import without_api_server
with reporting_errors(), without_api_server():
    from ray._private import services
    print(services.start_api_server())
"""
DEFINES_IT = "def start_api_server():\n    return 'started'\n"
CALLS_IT = "def start():\n    ray._private.services.start_api_server()\n"
IMPORTS_IT = "from ray._private.services import start_api_server\n"


@pytest.fixture
def with_fake_ray(tmp_path):
    def enter(version, services, node):
        (tmp_path / "ray/_private").mkdir(parents=True)
        (tmp_path / "ray/__init__.py").write_text(f"__version__ = {version!r}")
        (tmp_path / "ray/_private/services.py").write_text(services)
        (tmp_path / "ray/_private/node.py").write_text(node)
        return run([sys.executable, "-c", f"import sys; sys.path.insert(0, {str(tmp_path)!r}){ENTER_THE_PATCH}"])

    return enter


def test_the_installed_ray_is_the_one_that_the_patch_was_made_for():
    result = run([sys.executable, "-c", ENTER_THE_PATCH])
    assert (result.returncode, result.stdout, result.stderr) == (0, "('', None)\n", "")


def test_another_release_is_patched_with_a_warning(with_fake_ray):
    result = with_fake_ray("2.600.0", DEFINES_IT, CALLS_IT)
    assert (result.returncode, result.stdout) == (0, "('', None)\n")
    assert "a patch made for Ray 2.60, not 2.600.0" in result.stderr


@pytest.mark.parametrize(("services", "node"), [("", CALLS_IT), (DEFINES_IT, IMPORTS_IT)], ids=["gone", "bypassed"])
def test_a_ray_that_the_patch_would_miss_is_refused(with_fake_ray, services, node):
    result = with_fake_ray("3.0.0", services, node)
    assert (result.returncode, result.stdout) == (2, "")
    assert "Error: Ray 3.0.0 starts its API server in a way that megatron-rl cannot turn off" in result.stderr
    assert "Install ray==2.60.*" in result.stderr
