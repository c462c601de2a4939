"""The runs that test_rehearsal.py rehearses."""

import json
from dataclasses import dataclass, field, replace

from megatron_rl.cli.arguments import NO_DATA
from megatron_rl.config import load_config
from megatron_rl.tools.plan.shapes import PUBLISHED
from tests.support.harness import gpu_recipes

ONE_NODE = "ling-lite-1.5-8gpu"
FEW_CHUNKS = "trainer.head_chunk_tokens=4096"  # Most of a short model's operations are the head's.
LONG_SAMPLES = "data.max_prompt_tokens=3584"


@dataclass(frozen=True)
class Case:
    recipe: str | None
    overrides: list = field(default_factory=list)
    stage: str = "run"
    layers: int | None = 2
    fault: str | None = None
    model: dict | None = None
    """A config.json, in place of the recipe's model."""
    teachers: dict = field(default_factory=dict)
    """A config.json for each teacher that has no published shape."""
    fla: bool = True
    group: tuple[int, int] | None = None
    """A prompt's length and a number of responses, which together fill every other pack."""


def stages_that_train(recipe):
    stages = load_config(recipe, [], NO_DATA).stages
    return [stage.name for stage in stages if not stage.selects] or ["run"]


def on_ranks(ranks, model, *overrides, layers=2, lengths=(512, 7680), **options):
    """A model of its own, with a small vocabulary and few experts, so that its layers decide the peak."""
    cluster = f"cluster.gpus_per_node={ranks}"
    lengths = [f"data.max_prompt_tokens={lengths[0]}", f"rollout.max_new_tokens={lengths[1]}"]
    return Case("one-gpu", [cluster, *lengths, FEW_CHUNKS, *overrides], layers=layers, model=model, **options)


def like(source, architecture=None, model_type=None, **changes):
    fields = PUBLISHED[source].get("text_config", PUBLISHED[source]) | {"vocab_size": 1024} | changes
    return fields | ({"architectures": [architecture + "ForCausalLM"], "model_type": model_type} if model_type else {})


QWEN3_5, MOONLIGHT = "Qwen/Qwen3.5-35B-A3B", "moonshotai/Moonlight-16B-A3B-Instruct"
GEMMA, QWEN3, LLAMA = "google/gemma-2-2b-it", "Qwen/Qwen3-30B-A3B", "meta-llama/Llama-3.1-8B-Instruct"
MODELS = {
    "DeepSeek-V2": like(
        MOONLIGHT,
        "DeepseekV2",
        "deepseek_v2",
        n_routed_experts=8,
        scoring_func="softmax",
        topk_method="greedy",
        norm_topk_prob=False,
    ),
    "GLM-4.5": like("zai-org/GLM-4.5-Air", n_routed_experts=8, use_qk_norm=True),
    "GLM-4.7-Flash": like(
        MOONLIGHT,
        "Glm4MoeLite",
        "glm4_moe_lite",
        n_routed_experts=8,
        q_lora_rank=768,
        qk_nope_head_dim=192,
        v_head_dim=256,
    ),
    "Qwen3-Next": like(QWEN3_5, "Qwen3Next", "qwen3_next", num_experts=8, intermediate_size=5120, rope_parameters=None),
    "gpt-oss": like("openai/gpt-oss-20b", num_local_experts=4),
    "Mixtral": like(LLAMA, "Mixtral", "mixtral", num_local_experts=2, num_experts_per_tok=2, sliding_window=4096),
    "Qwen2-MoE": like(QWEN3, "Qwen2Moe", "qwen2_moe", num_experts=8, head_dim=64, shared_expert_intermediate_size=5632),
    "OLMoE": like(QWEN3, "Olmoe", "olmoe", num_experts=8, head_dim=64, num_key_value_heads=32, rms_norm_eps=1e-5),
    "Gemma 2": like(GEMMA),
    "Gemma 3": like(GEMMA, "Gemma3", "gemma3_text", sliding_window=1024, attn_logit_softcapping=None),
    "Qwen3.5": like(QWEN3_5, "Qwen3_5", "qwen3_5_text", intermediate_size=6144),
    "Mistral": like(LLAMA, "Mistral", "mistral", sliding_window=4096),
}
DENSE = ("Gemma 2", "Gemma 3", "Qwen3.5", "Mistral")
WAYS = {
    "Transformer Engine": (1, []),
    "torch backend": (1, ["model.backend=torch", "trainer.recompute=false"]),
    "tensor and context": (4, ["parallel={tp: 2, cp: 2}"]),
    "torch backend, tensor and context": (4, ["model.backend=torch", "parallel={tp: 2, cp: 2}"]),
    "pipeline, fp8": (2, ["parallel.pp=2", "model.megatron.fp8=hybrid"]),
    "fp32": (1, ["model.dtype=float32"]),
}
NO_ROUTES = "router.replay=none"
FAMILIES = {
    f"{name}, {way}": on_ranks(ranks, model, *overrides, *([NO_ROUTES] if name in DENSE else []))
    for name, model in MODELS.items()
    for way, (ranks, overrides) in WAYS.items()
}
FROZEN_EXPERTS = "model.freeze=['*.experts.*']"
SELECTIVE = "model.megatron={recompute_granularity: selective, recompute_modules: [layernorm, moe_act, core_attn]}"
FAMILIES |= {
    "gpt-oss, frozen experts": on_ranks(2, MODELS["gpt-oss"], FROZEN_EXPERTS, "parallel.ep=2"),
    "gpt-oss, critic": on_ranks(1, MODELS["gpt-oss"], "algorithm.name=ppo"),
    "Qwen3-Next, frozen experts": on_ranks(1, MODELS["Qwen3-Next"], FROZEN_EXPERTS),
    "Qwen3-Next, overlap": on_ranks(
        2, MODELS["Qwen3-Next"], "parallel.ep=2", "model.megatron.moe_shared_expert_overlap=true"
    ),
    "Qwen3-Next, plain delta rule": on_ranks(1, MODELS["Qwen3-Next"], fla=False),
    "GLM-4.7-Flash, fp8 in blocks": on_ranks(
        2, MODELS["GLM-4.7-Flash"], "model.megatron={fp8: e4m3, fp8_recipe: blockwise}", "parallel={tp: 2, ep: 2}"
    ),
}
SELECTIVE_CASES = {
    f"{name}, selective": on_ranks(1, MODELS[name], SELECTIVE, "trainer.recompute=false")
    for name in ("Qwen3-Next", "gpt-oss")
}
QUICK_FAMILIES = ["Gemma 3, torch backend"]
WHOLE_RECIPES = {
    f"{recipe} {stage}": Case(recipe, stage=stage, layers=None)
    for recipe in gpu_recipes()
    for stage in stages_that_train(recipe)
}
# Two layers have one of each kind, and cannot fill a pipeline.
RECIPES = {name: replace(case, overrides=["parallel.pp=1"], layers=2) for name, case in WHOLE_RECIPES.items()}
# Most of these three's time would go on their hundreds of experts, the ranks that hold them, and the head.
RECIPES |= {
    name: replace(RECIPES[name], overrides=["parallel={pp: 1, ep: 2}", "trainer.head_chunk_tokens=32768"], model=model)
    for name, model in {
        "deepseek-v3 run": like("deepseek-ai/DeepSeek-V3", n_routed_experts=16),
        "glm-4.5-air run": like("zai-org/GLM-4.5-Air", n_routed_experts=16),
        "qwen3.5-35b-a3b run": PUBLISHED[QWEN3_5] | {"text_config": like(QWEN3_5, num_experts=16)},
    }.items()
}
VARIANTS = {
    "pipeline": Case(ONE_NODE, ["parallel={pp: 2, ep: 4}", FEW_CHUNKS], layers=4),
    "interleaved, tied": Case("one-gpu", ["parallel={pp: 2, vpp: 2}", "cluster.gpus_per_node=2", FEW_CHUNKS], layers=4),
    "context": Case(
        ONE_NODE,
        ["parallel={cp: 2, ep: 2}", "cluster.gpus_per_node=2", "rollout.engines=1", "rollout.top_k=20", FEW_CHUNKS],
    ),
    "fp8": Case("one-gpu", ["model.megatron.fp8=hybrid", FEW_CHUNKS]),
    "fp8 in blocks": Case(
        "one-gpu",
        ["model.megatron={fp8: e4m3, fp8_recipe: blockwise}", "parallel={tp: 2, ep: 2}", "cluster.gpus_per_node=2"],
    ),
    "critic": Case("one-gpu", ["algorithm.name=ppo", "cluster.gpus_per_node=2", FEW_CHUNKS]),
    "torch backend": Case("one-gpu", ["model.backend=torch", "rollout.engine=embedded", "trainer.recompute=false"]),
    "fp32, sgd": Case("one-gpu", ["model.dtype=float32", "optimizer.name=sgd", LONG_SAMPLES]),
    "frozen experts": Case("one-gpu", ["model.freeze=['*block_sparse_moe*_linear*']"]),
}
SLOW_VARIANTS = {
    "sgd": Case("one-gpu", ["optimizer.name=sgd"], layers=8),
    "fp32": Case("one-gpu", ["model.dtype=float32"]),
    "fp32, torch backend": Case("one-gpu", ["model.dtype=float32", "model.backend=torch", LONG_SAMPLES]),
    "unfused": Case("rlpr-qwen", ["model.megatron.attention_backend=unfused"]),
    "unfused, long": Case("one-gpu", ["model.megatron.attention_backend=unfused", "data.max_prompt_tokens=15872"]),
    "frozen embedding": Case("one-gpu", ["model.freeze=['*embed*']"]),
    "frozen head": Case("rlpr-qwen", ["model.freeze=['*embed*', 'lm_head*']"]),
    "context, all-to-all": Case(
        "prorl", ["parallel.cp=2", "model.megatron.cp_comm_type=a2a"], stages_that_train("prorl")[0]
    ),
    "experts on both tensor ranks": Case("one-gpu", ["parallel.tp=2", "cluster.gpus_per_node=2"]),
}


def sharing(ranks, model, prompt, size, *overrides):
    """Packs of 8,192 tokens that hold one group."""
    return on_ranks(ranks, model, *overrides, lengths=(prompt, (8192 - prompt) // size), group=(prompt, size))


SMALL_QWEN3 = like(QWEN3, num_experts=8)
SAVING = "trainer.recompute=false"
SHARING = {
    "shared": sharing(1, SMALL_QWEN3, 1024, 4, SAVING),
    "shared, context": sharing(2, SMALL_QWEN3, 1024, 2, SAVING, "parallel.cp=2"),
    "shared in parts, fp8": sharing(1, SMALL_QWEN3, 4096, 8, "model.megatron.fp8=hybrid"),
    "shared in parts, tensor and context": sharing(4, SMALL_QWEN3, 4096, 8, SAVING, "parallel={tp: 2, cp: 2}"),
    "shared, all-to-all": sharing(2, MODELS["OLMoE"], 1024, 4, "parallel.cp=2", "model.megatron.cp_comm_type=a2a"),
    "shared, context, latent": sharing(2, MODELS["DeepSeek-V2"], 1024, 2, SAVING, "parallel.cp=2"),
    "shared, context, sinks": sharing(2, MODELS["gpt-oss"], 1024, 4, "parallel.cp=2"),
    "shared, context, delta net": sharing(2, MODELS["Qwen3-Next"], 1024, 4, "parallel.cp=2"),
}
LORA = "model.lora={}"
NARROW_LORA = "model.lora={rank: 4, targets: [attention, mlp, experts, router]}"
PPO_WITH_KL = "algorithm={name: ppo, kl_coef: 0.1}"
SELECTIVE_CASES["LoRA, gpt-oss, selective"] = on_ranks(1, MODELS["gpt-oss"], LORA, SELECTIVE, "trainer.recompute=false")
LORA_CASES = {
    "LoRA": Case("one-gpu", [LORA, FEW_CHUNKS]),
    "LoRA, reference and critic": Case("one-gpu", [LORA, PPO_WITH_KL, FEW_CHUNKS]),
    "LoRA, a reference that is reset": on_ranks(
        1, MODELS["Qwen2-MoE"], "model.lora.rank=256", "algorithm={kl_coef: 0.1, reference_reset_steps: 5}"
    ),
    "LoRA, biases": on_ranks(1, MODELS["gpt-oss"], LORA, "trainer.recompute=false"),
    "LoRA, delta net, fp8": on_ranks(
        2, MODELS["Qwen3-Next"], NARROW_LORA, "parallel={tp: 2, ep: 2}", "model.megatron.fp8=hybrid"
    ),
    "LoRA, latent, torch backend": on_ranks(1, MODELS["GLM-4.7-Flash"], NARROW_LORA, "model.backend=torch"),
    "LoRA, dense": on_ranks(2, MODELS["Mistral"], LORA, NO_ROUTES, "parallel.tp=2"),
    "LoRA, many experts": on_ranks(
        2, MODELS["GLM-4.7-Flash"] | {"n_routed_experts": 128}, LORA, "parallel={tp: 2, ep: 2}"
    ),
    "LoRA, attention alone": on_ranks(1, MODELS["Qwen2-MoE"], "model.lora.targets=[attention]"),
    "LoRA, short packs": Case("one-gpu", [LORA, NO_ROUTES, "trainer.micro_batch_tokens=1024"], model=MODELS["Mistral"]),
}


def distilling(ranks, policy, teachers, *overrides, algorithm="{name: distill}"):
    """`teachers` has a config.json for each local teacher, and None for a served one."""
    local = {f"made-up/teacher-{number}": fields for number, fields in enumerate(teachers) if fields}
    listed = [
        {"path": f"made-up/teacher-{number}"} if fields else {"url": "http://127.0.0.1:1"}
        for number, fields in enumerate(teachers)
    ]
    listed = [each | {"match": f"source-{number}"} for number, each in enumerate(listed)]
    settings = [f"algorithm={algorithm}", NO_ROUTES, f"teacher={json.dumps(listed)}", *overrides]
    return on_ranks(ranks, policy, *settings, teachers=local)


SMALL = like(LLAMA, hidden_size=1024, intermediate_size=2048, num_attention_heads=8)
WHOLE_VOCABULARY = SMALL | {"vocab_size": 128256}
MOE_TEACHER = like(QWEN3, num_experts=16, moe_intermediate_size=3072)
TORCH = "model.backend=torch"
DISTILLATION = {
    "dense policy, MoE teacher": distilling(2, SMALL, [MOE_TEACHER], "parallel.ep=2"),
    "MoE teacher, torch backend": distilling(2, SMALL, [MOE_TEACHER], "parallel={tp: 2, ep: 2}", TORCH),
    "dense teacher": distilling(1, SMALL, [like(LLAMA)]),
    "teacher's soft-capped head": distilling(1, WHOLE_VOCABULARY, [like(GEMMA, vocab_size=128256)]),
    "dense teacher, torch backend": distilling(1, SMALL, [like(LLAMA)], TORCH),
    "teacher beside a loaded trainer": distilling(1, SMALL, [like(LLAMA)], "rollout.offload=false"),
    "teacher beside a critic": distilling(
        1, SMALL, [like(LLAMA)], algorithm="{name: ppo, kl_coef: 0.1, distill_coef: 0.1}"
    ),
    "teacher, pipeline": distilling(2, SMALL, [like(LLAMA)], "parallel.pp=2"),
    "teacher, context": distilling(2, MODELS["Qwen2-MoE"], [like(LLAMA)], "parallel={cp: 2, ep: 2}"),
    "teacher with a delta net": distilling(1, SMALL, [MODELS["Qwen3-Next"]]),
    "teacher with latent attention": distilling(1, SMALL, [MODELS["GLM-4.7-Flash"]]),
    "teacher with biases": distilling(1, SMALL, [MODELS["gpt-oss"]]),
    "teacher with soft caps": distilling(1, SMALL, [MODELS["Gemma 2"]]),
    "teacher with a shared expert": distilling(1, SMALL, [MODELS["Qwen2-MoE"]], TORCH),
    "teachers' heads": distilling(1, WHOLE_VOCABULARY, [like(LLAMA, vocab_size=128256), WHOLE_VOCABULARY, None]),
    "teacher, LoRA": distilling(1, WHOLE_VOCABULARY, [WHOLE_VOCABULARY], LORA),
}
DPO = [
    "model.path=ibm-granite/granite-3.1-1b-a400m-instruct",
    "algorithm.name=dpo",
    "sft.max_tokens=4096",
    "trainer.micro_batch_tokens=4096",
    FEW_CHUNKS,
]
PAIRS_AND_PROCESS_REWARDS = {
    "DPO": Case(None, [*DPO, "cluster.gpus_per_node=2"]),
    "DPO, torch backend, LoRA": Case(None, [*DPO, "cluster.gpus_per_node=1", TORCH, LORA]),
    "PRIME": Case("one-gpu", ["algorithm.name=prime", "cluster.gpus_per_node=2", FEW_CHUNKS]),
    "PRIME, LoRA": Case("one-gpu", ["algorithm.name=prime", LORA, FEW_CHUNKS]),
}
METHODS = LORA_CASES | DISTILLATION | PAIRS_AND_PROCESS_REWARDS
QUICK_METHODS = ["dense policy, MoE teacher", "PRIME, LoRA"]
TWO_RANKS = Case("one-gpu", ["cluster.gpus_per_node=2", FEW_CHUNKS])
FAULTS = {
    "offload leak": replace(RECIPES["one-gpu run"], fault="offload leak"),
    "skipped collective": replace(TWO_RANKS, fault="skipped collective"),
    "gradients stay offloaded": replace(RECIPES["one-gpu run"], fault="gradients stay offloaded"),
    "flex": Case(ONE_NODE, ["model.megatron.moe_token_dispatcher_type=flex"]),
}
FULL_SIZE = {f"{name}, all layers": case for name, case in WHOLE_RECIPES.items()}
CASES = RECIPES | VARIANTS | SLOW_VARIANTS | FAMILIES | SELECTIVE_CASES | METHODS | SHARING | FAULTS | FULL_SIZE
# CI has another recipe, or another stage, with a model of the same family.
LIKE_ANOTHER = [
    "brorl run",
    "dense-7b math",
    "moonlight run",  # deepseek-v3
    "prorl run",  # rlpr-qwen
    "qwen3-30b-a3b run",
    "ring-lite code-science",
    "ring-lite general",
    "ring-lite sft",  # ring-lite math, and dense-7b sft
]
QUICK = [*(name for name in RECIPES if name not in LIKE_ANOTHER), *VARIANTS, *QUICK_FAMILIES, *QUICK_METHODS]
QUICK += ["shared, context"]
SLOW = [name for name in RECIPES | SLOW_VARIANTS | FAMILIES | METHODS | SHARING | FULL_SIZE if name not in QUICK]
