"""Transformer Engine's attention over shared prefixes: its Python on a CPU, and its fused kernels on a GPU."""

import json
import sys
from importlib.util import find_spec

import pytest
import torch

from megatron_rl.workers.worker import Worker
from tests.support.harness import ROOT, configure, run
from tests.support.te_packs import PACKS, attention_errors


@pytest.mark.long
def test_the_librarys_own_masks_give_each_sequence_its_history():
    result = run([sys.executable, "-m", "tests.support.te_on_cpu"], 600, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    by_pack = json.loads(result.stdout.splitlines()[-1])
    assert by_pack.keys() == PACKS.keys()
    assert by_pack["in parts"]["parts"] > by_pack["shared prompts"]["parts"] == 1
    for name, figures in by_pack.items():
        assert max(figures["errors"]) < 1e-5, name
        assert figures["kernels"] == ["unfused attention in Transformer Engine"]


@pytest.mark.gpu
@pytest.mark.skipif(find_spec("transformer_engine") is None, reason="needs Transformer Engine")
@pytest.mark.parametrize("name", PACKS)
def test_the_fused_kernels_give_each_sequence_its_history(name):
    worker = Worker(configure("unused", {}))
    worker.connect()
    figures = attention_errors(name, worker.device, torch.bfloat16)
    assert max(figures["errors"]) < 0.02
    if torch.cuda.get_device_capability() >= (9, 0):
        assert all(each.startswith(("cuDNN", "FlashAttention")) for each in figures["kernels"])
