"""`rollout.quantization=fp8` on real SGLang servers. Their FP8 layers and loaders are SGLang's own."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

from megatron_rl.trainer.job import train
from moe.errors import EngineError, InputError
from moe.opening import open_model
from rollout.sglang import transports
from rollout.sglang.checksums import read_checksums
from rollout.sglang.fp8 import Fp8Layout
from rollout.types import Request, Sampling
from tests.cluster.test_sglang_families import distance, forks, server  # noqa: F401
from tests.cluster.test_weight_sync import on_four_ranks, update
from tests.support import tiny
from tests.support.engines import attach
from tests.support.fp8_models import FP8, SIZES, blocky, quantized, rounded_model
from tests.support.harness import command, configure, read_rows, set_bucket_bytes, snapshot, start_policy, write_rows
from tests.support.published import rewritten, write_fp8
from tests.support.references import load_reference, response_logprobs, stored_tensors

pytestmark = pytest.mark.long

slow = partial(pytest.param, marks=pytest.mark.slow)


def trained_bytes(tensors):
    """The size in FP8 of all but the routers' selection biases, which do not change and so are sent only once."""
    frozen = ("e_score_correction_bias", "expert_bias")
    return sum(each.nbytes for name, each in quantized(tensors).items() if not name.endswith(frozen))


@pytest.fixture
def follows(server, settings, tmp_path):  # noqa: F811
    """Trains on a server, which must sample as transformers does on the rounded weights, before and after an update."""

    def run(folder, layout=None, changes=None, kept="^$", start=None, plain=None):
        layout = FP8 | (layout or {})
        own = {"rollout": {"engine": "sglang", "group_size": 2, "save": True, "max_restarts": 0}, "optimizer.lr": 0.003}
        own |= {"trainer.save_every": 1, "trainer.keep_checkpoints": 3}
        own |= {"algorithm.entropy_coef": 0.1}  # So that a step with equal rewards moves the weights too.
        with start or server(folder, layout, reads_files=False) as url:
            train(configure(folder, settings | own | {"rollout.urls": url} | layout | (changes or {})))
        first = load_reference(rounded_model(plain or folder, tmp_path / "first", kept))
        assert distance(first, tmp_path / "run/rollouts/step_000001.jsonl") < 1e-4
        assert distance(first, tmp_path / "run/rollouts/step_000002.jsonl") > 0.01
        assert command("export", tmp_path / "run/checkpoints/step_000001", tmp_path / "updated").returncode == 0
        second = load_reference(rounded_model(tmp_path / "updated", tmp_path / "second", kept))
        assert distance(second, tmp_path / "run/rollouts/step_000002.jsonl") < 1e-4
        metrics = read_rows(tmp_path / "run/metrics.jsonl")
        assert all(row["mismatch/max"] > 1e-3 for row in metrics)
        return metrics

    return run


@pytest.mark.parametrize(
    "family",
    [each if each == "deepseek_v3" else slow(each) for each in SIZES if each != "gpt_oss"],
)
def test_a_server_samples_from_the_rounded_weights(family, tiny_model, follows):
    folder = blocky(tiny_model, family)
    _, second = follows(folder)
    assert second["perf/sync_bytes"] == trained_bytes(stored_tensors(folder))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_5", "gemma3"])
def test_so_does_one_of_a_model_with_a_vision_tower(family, tiny_model, follows):
    follows(blocky(tiny_model, family, vision=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes", "layout", "kept"),
    [
        ("deepseek_v3", {}, {"tp": 2, "ep": 2}, "^$"),
        ("deepseek_v3", {"n_shared_experts": 1, "intermediate_size": 384}, {"tp": 2, "ep": 2}, r"shared|\.0\.mlp"),
        ("deepseek_v2", {"v_head_dim": 64}, {"tp": 2, "ep": 2}, "self_attn"),
        ("glm4_moe", {"head_dim": 64, "intermediate_size": 192}, {"tp": 2, "ep": 2, "dp": 2}, r"\.0\.mlp"),
        ("qwen3_moe_all_routed", {"moe_intermediate_size": 256, "num_key_value_heads": 1}, {"tp": 2}, "^$"),
        ("ling_lite", {}, {"tp": 2, "ep": 2}, "^$"),
        ("granite_moe", {}, {"tp": 2}, "^$"),
        ("ling_2", {"head_dim": 64}, {"tp": 2, "ep": 2}, "attention|shared"),
        ("qwen3_next", {}, {"tp": 2, "ep": 2}, "^$"),
        ("qwen3_next", {"linear_key_head_dim": 32, "shared_expert_intermediate_size": 64}, {}, "linear_attn|shared"),
        ("qwen3_5_moe", {}, {"tp": 2, "ep": 2}, "^$"),
        ("qwen3_5_moe", {"head_dim": 32, "linear_key_head_dim": 32}, {}, "_attn"),
        ("gemma2", {"head_dim": 32}, {}, "self_attn"),
        ("gemma3", {"head_dim": 32}, {}, "self_attn"),
    ],
)
def test_modules_that_a_layout_would_cut_through_a_block_stay_unquantised(
    family, changes, layout, kept, tiny_model, follows
):
    layout = {f"rollout.{key}": size for key, size in layout.items()}
    follows(blocky(tiny_model, family, **changes), layout, kept=kept)


@pytest.mark.slow
@pytest.mark.parametrize("sync", ["disk", "delta"])
def test_other_transports_fill_a_server_in_small_pieces(sync, tiny_model, follows, monkeypatch):
    # Too small for both of latent attention's down projections, which SGLang takes only together.
    set_bucket_bytes(monkeypatch, 40_000)
    monkeypatch.setattr(transports, "_DISK_BYTES", 1_000_000)
    follows(blocky(tiny_model, "deepseek_v3"), changes={"rollout.sync": sync})


@pytest.mark.slow
def test_lora_sends_only_the_merged_tensors_that_changed(tiny_model, follows):
    folder = blocky(tiny_model, "qwen3_moe_all_routed")
    _, second = follows(folder, changes={"model.lora.targets": ["attention"], "optimizer.lr": 0.02})
    sent = [each for name, each in quantized(stored_tensors(folder)).items() if "attn" in name and "_proj" in name]
    assert second["perf/sync_bytes"] == sum(each.nbytes for each in sent)


@pytest.mark.slow
def test_a_checkpoint_in_another_kind_of_fp8_is_quantised_anew(tiny_model, follows, tmp_path):
    plain = blocky(tiny_model, "deepseek_v3")
    meant = rewritten(plain, tmp_path / "meant", write_fp8(plain, tmp_path / "published"))
    follows(tmp_path / "published", plain=meant)


@pytest.mark.slow
def test_the_launcher_starts_a_users_own_fp8_server(tiny_model, forks, follows):  # noqa: F811
    folder = blocky(tiny_model, "qwen3_moe_all_routed")
    words = ["--model-path", str(folder), "--fp8-rollouts", "--skip-tokenizer-init", "--dtype", "float32"]
    follows(folder, start=forks([*words, "--skip-server-warmup", "--max-total-tokens", "2048"]))


def test_another_layout_and_lost_scales_are_noticed(tiny_model, server, tmp_path):  # noqa: F811
    folder = blocky(tiny_model, "deepseek_v3")
    model = open_model(folder)
    with server(folder, FP8) as url:
        with pytest.raises(InputError, match=r"started with --fp8-rollouts, so it needs rollout\.quantization=fp8"):
            attach(url, folder, tmp_path)
        with pytest.raises(InputError, match=r"other layers in FP8 .* Set rollout\.tp=1 rollout\.ep=1 rollout\.dp=1"):
            attach(url, folder, tmp_path, fp8=Fp8Layout(model, tp=4, ep=4))
        with closing(attach(url, folder, tmp_path, transport="disk", fp8=Fp8Layout(model))) as engine:
            tensors = quantized(stored_tensors(folder))
            lost = "model.layers.1.mlp.experts.3.up_proj.weight_scale_inv"
            with pytest.raises(EngineError, match=f"did not receive {lost}"):
                engine.load_weights([[named for named in tensors.items() if named[0] != lost]])
            # The server ignores this name, so that its scales stay scrambled, and only the checksums can tell.
            write = transports.write_tensors
            misnamed = {lost: lost.replace("experts.3", "experts.9")}
            with (
                mock.patch.object(
                    transports, "write_tensors", lambda to, own: write(to, {misnamed.get(n, n): own[n] for n in own})
                ),
                pytest.raises(EngineError, match=r"has a wrong model\.layers\.1\.mlp\.experts\.w13_weight"),
            ):
                engine.load_weights([list(tensors.items())])


@pytest.mark.slow
def test_an_unquantised_server_is_refused(tiny_model, server, tmp_path):  # noqa: F811
    folder = blocky(tiny_model, "deepseek_v3")
    with server(folder) as url, pytest.raises(InputError, match=r"needs an FP8 server.*launcher --fp8-rollouts"):
        attach(url, folder, tmp_path, fp8=Fp8Layout(open_model(folder)))


def sync_by_every_transport(url, folder, scratch, workers):
    """For each transport, the server's checksums after the second of two syncs. Then its samples, and the weights."""
    layout = {"rollout": {"engine": "sglang", "tp": 2, "ep": 2}, "parallel": {"tp": 2, "pp": 2, "ep": 2}}
    policy = start_policy(configure(folder, layout | FP8 | {"optimizer.lr": 1e-5}), workers)
    options = {"fp8": Fp8Layout(open_model(folder), tp=2, ep=2)}
    checksums = {}
    with mock.patch.object(transports, "is_loopback", lambda host: False):  # As if all the nodes could reach it.
        for transport in ("delta", "group", "disk", "ipc"):
            with closing(attach(url, folder, scratch / "sync", transport=transport, **options)) as engine:
                engine._client.servers[0] = replace(engine._client.servers[0], colocated_ranks=(1, 2))
                engine.load_weights(policy.weights())
                if transport == "delta":
                    update(policy)
                sent = engine.load_weights(policy.weights())
                checksums[transport] = read_checksums(engine._client), sent
                requests = [Request(each.prompt_ids, seed) for seed, each in enumerate(tiny.random_samples(groups=1))]
                samples = engine.generate(requests, Sampling(6, 1.0))
    return checksums, list(zip(requests, samples, strict=True)), snapshot(policy)


@pytest.mark.slow
def test_four_ranks_leave_the_same_bits_in_a_server_by_every_transport(tiny_model, server, tmp_path):  # noqa: F811
    folder = blocky(tiny_model, "deepseek_v3")
    with server(folder, FP8 | {"rollout.tp": 2, "rollout.ep": 2}) as url:
        checksums, samples, weights = on_four_ranks(partial(sync_by_every_transport, url, folder, tmp_path), tmp_path)
    assert all(each == checksums["group"][0] for each, _ in checksums.values())
    assert checksums["delta"][1] < checksums["group"][1] == trained_bytes(weights)
    reference = load_reference(rounded_model(rewritten(folder, tmp_path / "updated", weights), tmp_path / "rounded"))
    for request, sample in samples:
        expected = response_logprobs(reference, request.prompt_ids.tolist(), sample.ids.tolist())
        torch.testing.assert_close(torch.tensor(sample.logprobs), torch.as_tensor(expected), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_run_starts_its_own_fp8_server_and_so_does_an_evaluation(tiny_model, settings, tmp_path):
    folder = blocky(tiny_model, "qwen3_moe_all_routed")
    rows = write_rows(tmp_path / "held-out.jsonl", [{"prompt": f"say {n} briefly"} for n in range(12)])
    own = settings | {"rollout": {"engine": "sglang", "sync": "ipc", "save": True}} | FP8
    train(configure(folder, own))
    rounded = rounded_model(folder, tmp_path / "rounded")
    assert distance(load_reference(rounded), tmp_path / "run/rollouts/step_000001.jsonl") < 1e-4

    def responses(name, model, *overrides):
        output = f"trainer.output_dir={tmp_path / name}"
        words = [f"model.path={model}", f"data.eval={rows}", f"reward.name={settings['reward.name']}", output]
        result = command("eval", "tests/support/tiny.yaml", *words, *overrides)
        assert result.returncode == 0, result.stderr
        return [row["response"] for file in (tmp_path / name).glob("eval*/*/*.jsonl") for row in read_rows(file)]

    in_fp8 = responses("fp8", folder, "rollout.engine=sglang", "rollout.quantization=fp8")
    assert len(in_fp8) == 12
    assert in_fp8 == responses("by-transformers", rounded) != responses("plain", folder)
