"""The releases of other libraries that an install may take, and what is said of a torch that Megatron cannot use."""

import sys
import tomllib
from types import SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement

from megatron_rl.actor import compat
from megatron_rl.utils.errors import TrainingError
from tests.support.harness import ROOT

DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]


@pytest.mark.parametrize(("name", "version"), [("torch", "2.16.0"), ("typer", "0.28.0"), ("pydantic", "2.9.2")])
def test_an_install_refuses_a_release_with_which_nothing_trains(name, version):
    [requirement] = [each for each in map(Requirement, DEPENDENCIES) if each.name == name]
    assert version not in requirement.specifier


def test_a_torch_that_is_too_new_for_megatron_comes_with_its_remedy(monkeypatch):
    def fail(name):
        raise AttributeError("module 'torch.jit' has no attribute 'script'")

    versions = SimpleNamespace(version={"megatron-core": compat.MEGATRON_VERSION, "torch": "2.16.0"}.get)
    monkeypatch.setattr(compat, "_imported_for", None)
    monkeypatch.setattr(compat, "_adapt_to_cpu", lambda: None)
    monkeypatch.setattr(compat, "importlib", SimpleNamespace(import_module=fail, metadata=versions))
    monkeypatch.delitem(sys.modules, "megatron.core", raising=False)
    with pytest.raises(TrainingError, match=r"no attribute 'script'\. It needs another torch than 2\.16\.0") as raised:
        compat.import_megatron(torch.device("cpu"))
    [requirement] = [line for line in DEPENDENCIES if Requirement(line).name == "torch"]
    assert str(raised.value).endswith(f"-m pip install '{requirement}'")
