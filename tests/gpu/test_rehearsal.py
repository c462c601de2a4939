"""The GPU code paths, on fake CUDA tensors: every recipe, the layouts that none uses, and faults that must show."""

import json
import sys
from dataclasses import asdict

import pytest

from benchmarks.rehearsal.collectives import Call, differences
from benchmarks.rehearsal.short_models import with_layers
from megatron_rl.tools.plan.shapes import PUBLISHED
from moe.families import read_config
from moe.folder import ModelFolder
from tests.gpu.rehearsal_cases import CASES, FEW_CHUNKS, MODELS, ONE_NODE, QUICK, QWEN3_5, SELECTIVE_CASES, SLOW
from tests.support.harness import ROOT, run

GIB, MIB = 2**30, 2**20


def rehearse_cases(cases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rehearsal")
    (folder / "cases").write_text(json.dumps({name: asdict(case) for name, case in cases.items()}))
    runner = [sys.executable, "-m", "tests.support.rehearsal_runner"]
    result = run([*runner, folder / "cases", folder / "results"], 3600, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    return json.loads((folder / "results").read_text())


@pytest.fixture(scope="module")
def rehearsed(request, tmp_path_factory):
    """One process rehearses all the selected cases, since importing the libraries takes longer than most of them."""
    items = [item for item in request.session.items if item.module is request.module and hasattr(item, "callspec")]
    selected = {name: CASES[name] for item in items if (name := item.callspec.params.get("name"))}
    return rehearse_cases(selected, tmp_path_factory)


def assert_sound(figures):
    assert "error" not in figures, figures["error"]
    assert figures["differences"] == [], "\n".join(figures["differences"])
    for stage in figures["by_pipeline_rank"]:
        # Transformer Engine's workspaces take 160 MiB.
        assert stage["bytes_after_offload"] < 200 * MIB, "an offloaded rank keeps tensors on its GPU"
        assert stage["peak_bytes"] <= stage["planned_bytes"] <= 1.1 * stage["peak_bytes"]


@pytest.mark.long
@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_ranks_agree_offload_fully_and_peak_as_planned(name, rehearsed):
    figures = rehearsed[name]
    assert_sound(figures)
    plan = figures["plan"]
    assert len(figures["by_pipeline_rank"]) == plan["layout"]["pp"]
    assert len(figures["collectives"]) >= min(2, plan["ranks"])
    tensors = [sum(rank.values()) - rank["reserve"] - rank.get("engine", 0) for rank in plan["bytes_by_pipeline_rank"]]
    assert tensors == [stage["planned_bytes"] for stage in figures["by_pipeline_rank"]]
    assert rehearsed["patches on torch"] == []


CUDNN, FLASH = "cuDNN's fused attention in Transformer Engine", "PyTorch's FlashAttention"
KERNELS = {
    "one-gpu run": [CUDNN],
    "shared, context": [CUDNN],
    "fp32, sgd": ["unfused attention in Transformer Engine"],
    "gpt-oss-20b run": [FLASH],
    "qwen3.5-35b-a3b run": [FLASH, "flash-linear-attention's gated delta rule"],
    "rlpr-gemma run": ["masked blocks with their scores written out"],
}


@pytest.mark.long
@pytest.mark.parametrize("name", KERNELS)
def test_attention_names_its_kernels_and_never_waits_for_the_gpu(name, rehearsed):
    assert rehearsed[name]["kernels"] == KERNELS[name]
    # A wait in a library counts for our innermost caller. For Megatron's own token dispatcher, that is `passes`.
    waiting = {module.removeprefix("megatron_rl.actor.") for module in rehearsed[name]["syncing_modules"]}
    assert waiting <= {"dispatcher", "passes"}
    assert waiting or name == "rlpr-gemma run"


@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen3-30b-a3b-8gpu run"])
def test_the_routers_copies_of_their_starting_weights_are_offloaded(name, rehearsed):
    assert rehearsed[name]["bytes_after_offload"] < 160 * MIB + 128 * 2048 * 2


@pytest.mark.long
@pytest.mark.parametrize("name", ["ring-lite math", "torch backend"])
def test_swiglu_and_the_softmax_are_fused_and_routed_rows_are_not_sorted(name, rehearsed):
    operations = rehearsed[name]["pack_bytes_by_operation"].keys()
    assert operations >= {"swiglu_forward", "swiglu_backward", "softmax_forward", "softmax_backward"}
    assert not operations & {"silu", "silu_backward", "chunk_sort_fwd", "chunk_sort_bwd"}


@pytest.mark.long
@pytest.mark.parametrize("name", ["dense policy, MoE teacher"])
def test_a_teacher_stays_in_host_memory_outside_its_pass(name, rehearsed):
    figures = rehearsed[name]
    experts = 2 * (2 * 8 * 3 * 3072 * 2048)  # A rank's half of them, in two layers, in bf16.
    assert figures["peak_bytes_by_phase"]["log-probs"] < experts < figures["host_peak_bytes"]
    assert figures["bytes_after_offload"] < 161 * MIB  # The teacher's head alone has 4 MiB.
    states = 2 * 8192 * 2048 * 2  # Those of two packs.
    planned = figures["plan"]["host_bytes_a_node"]["offloaded tensors"]
    assert planned == pytest.approx(2 * (figures["host_peak_bytes"] - states), rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["LoRA, reference and critic"])
def test_a_second_base_never_exists_even_while_the_critic_is_built(name, rehearsed):
    base = 2 * (49155 * 1024 + 2 * 32 * 3 * 512 * 1024)  # Granite's embedding and two layers of experts, in bf16.
    assert base < rehearsed[name]["peak_bytes_by_phase"]["load"] < 1.75 * base


@pytest.mark.slow
@pytest.mark.parametrize("name", SELECTIVE_CASES)
def test_selective_recomputation_needs_less_than_planned(name, rehearsed):
    assert "error" not in rehearsed[name], rehearsed[name]["error"]
    assert rehearsed[name]["peak_bytes"] < rehearsed[name]["planned_bytes"]


@pytest.mark.long
@pytest.mark.parametrize("name", [f"{ONE_NODE} run", "qwen3-30b-a3b-8gpu run", "rlpr-qwen run"])
def test_planned_host_memory_covers_a_nodes_ranks(name, rehearsed):
    held, planned = 8 * rehearsed[name]["host_peak_bytes"], rehearsed[name]["plan"]["host_bytes_a_node"]
    assert 0.98 * held < planned["offloaded tensors"] < 1.1 * held + 8 * GIB


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("offload leak", "an offloaded rank keeps tensors"),
        ("skipped collective", r"rank 0 calls allreduce\(64 x torch.float32.*where rank 1 calls"),
        ("gradients stay offloaded", "uses an offloaded tensor"),
        ("flex", "flex needs DeepEP, which cannot be imported"),
    ],
)
def test_a_fault_that_is_put_back_fails_the_rehearsal(name, complaint, rehearsed):
    with pytest.raises(AssertionError, match=complaint):
        assert_sound(rehearsed[name])


@pytest.mark.long
def test_the_command_reports_a_ranks_figures(tmp_path):
    arguments = ["one-gpu", "--layers", 1, FEW_CHUNKS, "--gpu", "B200", "--json", tmp_path / "figures.json"]
    result = run([sys.executable, ROOT / "benchmarks/rehearse.py", *arguments], env={"HF_HUB_OFFLINE": "1"})
    assert result.returncode == 0, result.stderr
    figures = json.loads((tmp_path / "figures.json").read_text())["run"]
    # Granite's tied embedding, and one layer of attention, a router and 32 experts. Each value takes 18 bytes.
    values = 49155 * 1024 + 1024 * (2 * 1024 + 2 * 512) + 32 * 1024 + 32 * 3 * 512 * 1024
    assert figures["peak_bytes"] > 18 * values > 50 * (figures["bytes_after_offload"] - 160 * MIB)
    assert figures["host_peak_bytes"] == pytest.approx(14 * values, rel=0.01)
    assert figures["pack"]["bytes_moved"] > 4 * 4 * 49155 * figures["pack"]["tokens"]
    # The softmax reads the bf16 logits once. Its backward pass reads them again, and writes their gradient.
    logits = 2 * 49155 * figures["pack"]["tokens"]
    by_operation = figures["pack_bytes_by_operation"]
    assert by_operation["softmax_forward"] == pytest.approx(logits, rel=0.02)
    assert by_operation["softmax_backward"] == pytest.approx(2 * logits, rel=0.02)
    assert sum(by_operation.values()) == pytest.approx(figures["pack"]["bytes_moved"])
    assert figures["pack"]["operations"] > figures["pack"]["host_syncs"] > 0
    assert f"{figures['peak_bytes'] / GIB:.2f} GiB of the GPU's 178.4" in result.stdout


@pytest.mark.slow
def test_the_command_fails_if_a_rank_would_run_out_of_memory():
    arguments = ["one-gpu", "--layers", 1, "model.dtype=float32", "data.max_prompt_tokens=32256"]
    result = run([sys.executable, ROOT / "benchmarks/rehearse.py", *arguments], env={"HF_HUB_OFFLINE": "1"})
    assert result.returncode == 1
    assert "would run out of memory" in result.stdout


@pytest.mark.parametrize("layers", [2, 5])
@pytest.mark.parametrize("source", [*MODELS, QWEN3_5, "deepseek-ai/DeepSeek-V3"])
def test_a_model_that_is_cut_keeps_each_kind_of_layer(source, layers):
    fields = MODELS.get(source) or PUBLISHED[source] | {"n_routed_experts": 16}
    whole = ModelFolder(source, ROOT, fields, *read_config(fields, source))
    cut = with_layers(whole, layers).architecture
    assert (cut.layers, set(cut.layer_specs)) == (layers, set(whole.architecture.layer_specs))


SUM = Call("step", "allreduce", "data", (0, 1), "4 x float32")
GATHER = Call("step", "allgather", "tensor", (0, 1, 2), "4 x float32")
SEND = Call("step", "send", "pipeline", (0, 1), "4 x float32")


@pytest.mark.parametrize(
    ("first", "second", "count"),
    [
        ([SUM, SEND, GATHER], [SUM, GATHER, SEND._replace(op="recv")], 0),
        ([SUM._replace(members=(0, 2)), SUM], [SUM], 0),
        ([SUM, SUM], [SUM], 1),
        ([SUM, GATHER], [GATHER, SUM], 1),
        ([SUM], [SUM._replace(payload="5 x float32")], 1),
        ([SEND], [], 1),
        ([], [SEND._replace(op="recv")], 1),
        ([SEND], [SEND._replace(op="recv", payload="4 x bfloat16")], 1),
    ],
)
def test_ranks_must_agree_on_the_order_and_sizes_of_what_they_share(first, second, count):
    assert len(differences({0: first, 1: second})) == count
