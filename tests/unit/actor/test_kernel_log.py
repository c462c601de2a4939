"""The log names the attention kernels that ran."""

import logging

import pytest

from tests.support import tiny
from tests.support.harness import compute_advantages, configure, start_policy


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("gemma2", "masked blocks with their scores written out"),
        ("qwen3_next", "PyTorch's SDPA in masked blocks, the gated delta rule in plain torch"),
    ],
)
def test_each_kernel_is_named_once_a_run(tiny_model, caplog, family, names):
    config = configure(tiny_model(family), {"model.dtype": "float32"})
    policy = start_policy(config)
    with caplog.at_level(logging.INFO, "megatron_rl"):
        for _ in range(2):
            policy.train(compute_advantages(tiny.random_samples(), config.algorithm))
    assert [line for line in caplog.messages if line.startswith("Attention")] == [f"Attention: {names}"]
