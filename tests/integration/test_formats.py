"""What earlier releases stored must open. The archives in tests/formats are never made again.

For a new format, add one: `python -m tests.integration.test_formats`.
"""

import shutil
import tarfile
import tempfile
from pathlib import Path

import pytest

from megatron_rl.checkpoints.export import export
from megatron_rl.checkpoints.state import ADAPTER_FORMAT, FORMAT, MASK_FORMAT, read_header
from megatron_rl.config import load_config
from megatron_rl.trainer.job import train
from megatron_rl.utils.errors import DataError
from moe.opening import open_model
from rollout.replay import read_samples
from tests.support import tiny
from tests.support.harness import REWARDS, assert_same_weights, configure, read_rows, without_times, write_rows
from tests.support.method_references import sampled_distributions
from tests.support.references import load_reference, stored_tensors

ARCHIVES = Path(__file__).parents[1] / "formats"


def go_on(folder, run, *settings, steps=3):
    paths = {"model.path": "model", "data.train": "rows.jsonl", "reward.name": "reward.py:low_numbers"}
    overrides = [f"{key}={folder}/{name}" for key, name in (paths | {"trainer.output_dir": run}).items()]
    train(load_config(folder / run / "config.yaml", [*overrides, f"trainer.steps={steps}", *settings]))


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_stored_run_exports_and_goes_on_as_it_did_then(tmp_path, number):
    with tarfile.open(ARCHIVES / f"{number}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    export(tmp_path / "run", tmp_path / "exported", None, best=False)
    rounding = 1e-6 if number == ADAPTER_FORMAT else 0  # Another CPU may round an adapter's product in another way.
    assert_same_weights(stored_tensors(tmp_path / "exported"), stored_tensors(tmp_path / "run/hf"), rounding)
    go_on(tmp_path, "run")
    assert read_header(tmp_path / "run/checkpoints/step_000003").format == number
    assert_same_weights(stored_tensors(tmp_path / "run/hf"), stored_tensors(tmp_path / "later/hf"), 1e-5)
    now, then = (without_times(read_rows(tmp_path / run / "metrics.jsonl"))[-1] for run in ("run", "later"))
    assert then["rollout/staleness"] > 0
    assert {name: now[name] for name in then} == pytest.approx(then, rel=1e-3, abs=1e-5)


def test_a_stored_run_goes_on_without_the_fields_that_its_release_did_not_read(tmp_path):
    with tarfile.open(ARCHIVES / "1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    # That release would have stored the same run for these rows.
    unread = {"tools": [{"name": "now", "description": "?"}], "chat_template_kwargs": "none"}
    write_rows(tmp_path / "rows.jsonl", [row | unread for row in read_rows(tmp_path / "rows.jsonl")])
    go_on(tmp_path, "run")
    assert_same_weights(stored_tensors(tmp_path / "run/hf"), stored_tensors(tmp_path / "later/hf"), 1e-5)
    go_on(tmp_path, "run", "data.plain_rows=false", steps=4)  # The user's own config never had the key.
    with pytest.raises(DataError, match="chat_template_kwargs must be an object"):
        go_on(tmp_path, "run", "data.plain_rows=false", "data.may_change=true", steps=5)


def test_stored_sampling_masks_are_the_sets_that_the_starting_model_kept(tmp_path):
    with tarfile.open(ARCHIVES / f"{MASK_FORMAT}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    model = load_reference(tmp_path / "model")
    samples = read_samples(tmp_path / "run/rollouts/step_000001.jsonl", open_model(tmp_path / "model").architecture, {})
    sizes = set()
    for sample in samples:
        whole = sampled_distributions(model, sample, 1.0).detach()
        sets = sample.sampling_mask.to_lists()
        for token, logprob, kept, logprobs in zip(sample.response_ids, sample.logprobs, sets, whole, strict=True):
            assert set(kept) == set(logprobs.topk(len(kept)).indices.tolist())
            assert logprob == pytest.approx((logprobs[token] - logprobs[kept].logsumexp(0)).item(), abs=1e-4)
            sizes.add(len(kept))
    assert len(sizes) > 1


def test_a_stored_buffer_keeps_its_sampling_masks_through_a_resume(tmp_path):
    with tarfile.open(ARCHIVES / f"{MASK_FORMAT}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    go_on(tmp_path, "run")
    now, then = (read_rows(tmp_path / run / "rollouts/step_000003.jsonl") for run in ("run", "later"))
    assert read_rows(tmp_path / "later/metrics.jsonl")[-1]["rollout/staleness"] > 0  # Some came from the buffer.
    assert [row["sampling_mask"] for row in now] == [row["sampling_mask"] for row in then]


def test_an_adapter_with_sampling_masks_has_their_format_and_exports(trained, tmp_path):
    trained({"model.lora.rank": 2, "rollout.top_k": 5, "optimizer.lr": 0.01, "trainer.steps": 1})
    assert read_header(tmp_path / "run/checkpoints/step_000001").format == 3
    export(tmp_path / "run", tmp_path / "exported", None, best=False)
    assert_same_weights(stored_tensors(tmp_path / "exported"), stored_tensors(tmp_path / "run/hf"), 1e-6)


def write_archive(folder):
    (folder / "model").mkdir()
    small = {"hidden_size": 8, "head_dim": 4, "num_hidden_layers": 2, "num_experts": 6, "vocab_size": 300}
    tiny.write_model(folder / "model", "ling_2", **small, intermediate_size=8, moe_intermediate_size=4)
    rows = write_rows(folder / "rows.jsonl", [{"prompt": f"say {number}"} for number in range(5)])
    settings = {
        "data.train": rows,
        "reward.name": f"{shutil.copy(REWARDS, folder / 'reward.py')}:low_numbers",
        "rollout": {"mode": "partial", "pool_size": 16, "stop_token_ids": list(range(0, 300, 4)), "save": True},
        "rollout.top_k": 5,
        "rollout.top_p": 0.1,  # The random model is so unsure that this cuts some sets below five.
        "algorithm": {"kl_coef": 0.1, "reference_reset_steps": 2},
        "router": {"replay": "rollout", "balance_coef": 0.1},
        "optimizer": {"lr": 0.01, "eps": 0.01, "warmup_updates": 4},
    }
    train(configure(folder / "model", settings | {"trainer.output_dir": folder / "run"}))
    train(configure(folder / "model", settings | {"trainer.output_dir": folder / "later", "trainer.steps": 3}))
    shutil.rmtree(folder / "later/checkpoints")
    ARCHIVES.mkdir(exist_ok=True)
    with tarfile.open(ARCHIVES / f"{FORMAT}.tar.xz", "x:xz") as archive:
        archive.add(folder, ".")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_archive(Path(scratch))
