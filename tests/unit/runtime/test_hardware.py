import sys
from functools import partial

import pytest
import torch

from megatron_rl.runtime.hardware import Hardware
from megatron_rl.trainer.job import train
from megatron_rl.utils.cores import usable_cores
from tests.support.forked import exit_codes, forked
from tests.support.harness import configure, run

REFAULTS = """
import resource, sys, torch
from megatron_rl.runtime.hardware import tune_allocator
if sys.argv[1] == "tuned":
    tune_allocator()
for _ in range(8):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    torch.ones(1 << 24)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.parametrize(
    ("capability", "bf16_instructions", "limit", "expected"),
    [
        ("AVX512", True, "", torch.bfloat16),
        ("AVX512", False, "", torch.float32),
        ("AVX2", False, "", torch.float32),
        ("AVX512", True, "AVX2", torch.float32),
        ("AVX512", True, "avx512_core", torch.float32),
    ],
)
def test_auto_is_bf16_only_where_the_cpu_has_it(monkeypatch, capability, bf16_instructions, limit, expected):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: bf16_instructions)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    assert Hardware.of(torch.device("cpu")).dtype("auto") == expected
    assert Hardware.of(torch.device("cpu")).dtype("bfloat16") == torch.bfloat16


@pytest.mark.long
def test_the_tuned_allocator_reuses_pages():
    default, tuned = (int(run([sys.executable, "-c", REFAULTS, mode]).stdout) for mode in ("default", "tuned"))
    assert tuned < default / 4


@pytest.mark.parametrize("threads", [1, 3, None])
def test_a_run_computes_on_the_threads_that_it_is_given(trained, threads):
    torch.set_num_threads(7)
    trained({"trainer.threads": threads, "trainer.steps": 1}, "llama")
    assert torch.get_num_threads() == (threads or usable_cores())


def trains_without_inductor(config, rank):
    train(config)
    assert "torch._inductor.compile_fx" not in sys.modules


@pytest.mark.long
def test_a_cpu_rank_does_not_load_inductor(tiny_model, settings):
    config = configure(tiny_model("qwen3_moe"), settings)
    assert exit_codes(forked(partial(trains_without_inductor, config), 1)) == {0}
