"""Megatron's own module for DeepEP, beside packages that are laid out as the DeepEP that SGLang installs."""

import runpy
import sys

import pytest

from megatron_rl.actor import deepep
from megatron_rl.actor.compat import import_megatron
from megatron_rl.runtime.hardware import local_device
from megatron_rl.utils.errors import ConfigError

VERSION_2 = "class Buffer: ...\nclass EventOverlap: ...\nfrom .utils import EventHandle\n"


@pytest.fixture
def megatron_finds(tmp_path, monkeypatch):
    """Installs a DeepEP with this `__init__`, and says whether Megatron can then use it."""
    import_megatron(local_device())
    from megatron.core.transformer.moe import fused_a2a

    def install(source, prepare=deepep.import_deepep):
        (tmp_path / "deep_ep").mkdir(exist_ok=True)
        (tmp_path / "deep_ep/__init__.py").write_text(source)
        (tmp_path / "deep_ep/utils.py").write_text("class EventHandle: ...\n")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(deepep, "_failure", None)
        for name in ("deep_ep", "deep_ep.utils"):
            monkeypatch.setitem(sys.modules, name, None)
            del sys.modules[name]
        prepare()
        return runpy.run_path(fused_a2a.__file__)["HAVE_DEEP_EP"]

    return install


def test_megatron_can_use_version_2(megatron_finds):
    assert not megatron_finds(VERSION_2, prepare=lambda: None)
    assert megatron_finds(VERSION_2)
    deepep.require_deepep("deepep")
    with pytest.raises(ConfigError, match="needs a build of DeepEP with HybridEP"):
        deepep.require_deepep("hybridep")


def test_one_that_refuses_the_machine_stops_only_the_flex_dispatcher(megatron_finds):
    source = "assert False, 'Duplicate NCCL runtime'"
    with pytest.raises(AssertionError):
        megatron_finds(source, prepare=lambda: None)
    assert not megatron_finds(source)
    with pytest.raises(ConfigError, match=r"cannot be imported \(AssertionError: Duplicate NCCL runtime\)"):
        deepep.require_deepep("deepep")
