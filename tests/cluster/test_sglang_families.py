"""Each family on a real SGLang server: it takes a run's syncs, and then samples and routes as the trainer does."""

import json
import shutil
from contextlib import closing, contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from megatron_rl.runtime.hardware import Hardware
from megatron_rl.runtime.run_spec import resolve_run_spec
from megatron_rl.trainer.job import train
from megatron_rl.workers import server_args
from moe.errors import InputError
from moe.opening import open_model
from rollout.engine import Meter
from rollout.sglang import transports
from rollout.sglang.arguments import Arguments
from rollout.sglang.client import Client, Server
from rollout.sglang.cpu import CPU_DEFAULTS
from rollout.sglang.fit import check_fit
from rollout.sglang.generation import SGLangGeneration
from rollout.sglang.model import RANDOM_WEIGHTS, reads_weight_files
from rollout.sglang.replies import ReplyParser, request_reply
from rollout.types import Request, Sampling
from tests.support.engines import attach
from tests.support.harness import command, configure, read_rows, set_bucket_bytes, wait_until, write_rows
from tests.support.published import rewritten, with_prediction_layer, write_fp8, write_mxfp4
from tests.support.references import load_reference, response_distributions, response_logprobs, routes_of
from tests.support.server_forks import server_forks
from tests.support.tiny import write_tokenizer

pytestmark = pytest.mark.long

WINDOWS = {"use_sliding_window": True, "sliding_window": 5}
YARN = {"rope_type": "yarn", "factor": 8.0, "rope_theta": 5000.0, "original_max_position_embeddings": 64}
CLASSES = [
    *(f"{name}ForCausalLM" for name in ("DeepseekV3", "Glm4Moe", "Glm4MoeLite", "GptOss", "Gemma2", "Gemma3")),
    *(f"{name}ForCausalLM" for name in ("Mistral", "Mixtral", "Olmoe", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe")),
    *("LlamaForCausalLM", "GraniteMoeForCausalLM"),
    *("Qwen3NextForCausalLM", "Qwen3_5ForCausalLM", "BailingMoeV2ForCausalLM", "Gemma3ForConditionalGeneration"),
]


def case(family, name=None, slow=False, edits=None, **changes):
    """`changes` go to transformers as it makes the model. `edits` go to its config.json, where ... deletes a field."""
    return pytest.param(family, changes, edits or {}, id=name or family, marks=[pytest.mark.slow] if slow else [])


CASES = [
    case("deepseek_v2", edits={"norm_topk_prob": True}),
    case("deepseek_v3", slow=True),
    case("glm4_moe", slow=True),
    case("glm4_moe_lite", slow=True),
    case("gpt_oss", slow=True),
    case("gemma2", layer_types=("full_attention", "sliding_attention", "sliding_attention")),
    case("gemma3", "gemma3-with-vision", vision=True),
    case("mistral"),
    case("mixtral", slow=True, head_dim=12),
    case("olmoe", slow=True, num_key_value_heads=4),
    case("qwen2_moe", head_dim=12),
    case("qwen3_next", slow=True),
    case("qwen3_5_moe", "qwen3_5_moe-with-vision", vision=True),
    case("qwen3_5", "qwen3_5-with-vision", slow=True, vision=True),
    case("qwen3_5", slow=True),
    case("qwen3_5_moe", slow=True),
    case("gemma3", slow=True),
    case("llama", slow=True),
    case("granite_moe", slow=True, head_dim=12),
    case("qwen2", "qwen2-with-windows", slow=True, head_dim=12, max_window_layers=1, **WINDOWS),
    case("qwen3", "qwen3-with-windows", slow=True, max_window_layers=1, **WINDOWS),
    case("qwen3_moe_all_routed", "qwen3_moe-with-windows", slow=True, **WINDOWS),
    case(
        "qwen3",
        "yarn-with-one-mscale",
        slow=True,
        edits={"rope_parameters": YARN | {"mscale": 0.5, "mscale_all_dim": 0}},
    ),
    case("deepseek_v2", "deepseek_v2-greedy", slow=True, topk_method="greedy", edits={"rope_parameters": YARN}),
    case(
        "deepseek_v3",
        "moonlight",
        slow=True,
        q_lora_rank=None,
        n_group=1,
        topk_group=1,
        edits={"rope_parameters": ..., "rope_theta": 50000.0, "auto_map": {"AutoConfig": "absent.Config"}},
    ),
    case(
        "deepseek_v3",
        "kimi_k2",
        slow=True,
        edits={
            "model_type": "kimi_k2",
            "auto_map": {"AutoConfig": "absent.Config"},
            "rope_parameters": ...,
            "rope_theta": 5000.0,
            "rope_scaling": {
                "type": "yarn",
                "factor": 8,
                "mscale_all_dim": 0.7,
                "original_max_position_embeddings": 64,
            },
        },
    ),
    case("glm4_moe_lite", "glm4_moe_lite-two-dense", slow=True, mlp_layer_types=("dense", "dense", "sparse")),
    case(
        "qwen3_next",
        "qwen3_next-as-transformers-4",
        slow=True,
        edits={"rope_parameters": ..., "layer_types": ..., "rope_theta": 500.0, "full_attention_interval": 2},
    ),
    case(
        "gemma3",
        "gemma3-as-transformers-4",
        slow=True,
        edits={
            "rope_parameters": ...,
            "layer_types": ...,
            "sliding_window_pattern": 2,
            "rope_theta": 3000.0,
            "rope_local_base_freq": 50.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
]


@pytest.fixture(scope="module")
def forks(tmp_path_factory):
    with server_forks(CLASSES, tmp_path_factory.mktemp("servers")) as start:
        yield start


@pytest.fixture
def server(forks, monkeypatch):
    """Starts a server with the arguments that a run would give it."""
    monkeypatch.setattr(server_args, "require_startable", lambda *_: None)  # The forks stand in for the delta kernels.

    def start(folder, settings=None, nodes=1, reads_files=True, **extra):
        config = configure(folder, {"rollout.engine": "sglang", "rollout.max_batch": 8} | (settings or {}))
        model = open_model(folder)
        run_spec = resolve_run_spec(config, model, Hardware.assumed(on_gpu=False), 1)
        arguments = server_args.server_arguments(run_spec, nodes=nodes)
        arguments = replace(arguments, extra={"max_total_tokens": 2048, "chunked_prefill_size": 512} | extra)
        return forks(arguments if reads_files and reads_weight_files(model) else arguments.with_fixed(**RANDOM_WEIGHTS))

    return start


@pytest.fixture
def run_on(settings, tmp_path):
    """Trains for two steps on a server, or without a URL on the run's own, and checks that the server followed."""

    def run(url, folder, changes=None):
        # The prompts are longer than any window.
        rows = write_rows(tmp_path / "long.jsonl", [{"prompt": f"say {n} plus 1 plus 2 briefly"} for n in range(4)])
        has_experts = open_model(folder).architecture.experts is not None
        rollout = {"engine": "sglang", "max_new_tokens": 9, "group_size": 2, "save": True, "max_restarts": 0}
        own = {"rollout": rollout | ({"urls": url} if url else {}), "data.train": rows, "optimizer.lr": 0.01}
        own |= {"router.replay": "rollout"} if has_experts else {}
        train(configure(folder, settings | own | (changes or {})))
        first, second = read_rows(tmp_path / "run/metrics.jsonl")
        assert max(first["mismatch/max"], second["mismatch/max"]) < 1e-4
        assert 0 <= first["engine/cache_use"] <= 1 and first["engine/queue"] >= 0
        assert first["engine/retractions"] == 0 and 0 <= first["engine/cache_hits"] < 1
        if has_experts:
            assert (first["router/agreement_min"], second["router/agreement_min"]) == (1, 1)

    return run


def edited(folder, target, edits):
    shutil.copytree(folder, target)
    config = json.loads((folder / "config.json").read_text()) | edits
    (target / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))
    return target


def distance(reference, rollouts):
    return max(
        abs(row["logprobs"] - response_logprobs(reference, row["prompt_ids"], row["response_ids"])).max()
        for row in read_rows(rollouts)
    )


def assert_started_as(reference, run_folder):
    """The first step sampled from the reference's weights, and the second from others."""
    assert distance(reference, run_folder / "rollouts/step_000001.jsonl") < 1e-4
    assert distance(reference, run_folder / "rollouts/step_000002.jsonl") > 0.01


@pytest.fixture
def fp8(tiny_model, tmp_path):
    """A DeepSeek-V3 as it is published, and the plain model that it stands for."""
    plain = tiny_model("deepseek_v3", rms_norm_eps=1e-2)  # The latent vectors' norms keep 1e-6.
    meant = write_fp8(with_prediction_layer(plain, tmp_path / "with-prediction"), tmp_path / "fp8")
    return tmp_path / "fp8", rewritten(
        plain, tmp_path / "meant", {name: meant[name] for name in open_model(plain).table}
    )


@pytest.mark.parametrize(("family", "changes", "edits"), CASES)
def test_a_server_follows_the_trainer(family, changes, edits, tiny_model, server, run_on, tmp_path):
    folder = edited(tiny_model(family, **changes), tmp_path / "model", edits)
    with server(folder) as url:
        run_on(url, folder)
    # transformers has no class for Kimi K2.
    reference = load_reference(
        edited(folder, tmp_path / "known", {"model_type": "deepseek_v3"} if "model_type" in edits else {})
    )
    assert_started_as(reference, tmp_path / "run")


@pytest.mark.parametrize("sync", ["group", pytest.param("disk", marks=pytest.mark.slow)])
def test_an_fp8_model_fills_a_server_in_small_pieces(sync, fp8, server, run_on, tmp_path, monkeypatch):
    folder, meant = fp8
    # Too small for both of latent attention's down projections, which SGLang takes only together.
    set_bucket_bytes(monkeypatch, 4 * 2400)
    monkeypatch.setattr(transports, "_DISK_BYTES", 4 * 10_000)
    with server(folder) as url:
        run_on(url, folder, {"rollout.sync": sync})
    assert_started_as(load_reference(meant), tmp_path / "run")


def test_an_mxfp4_model_fills_a_server_through_the_disk(tiny_model, server, run_on, tmp_path, monkeypatch):
    plain = tiny_model("gpt_oss", hidden_size=64, intermediate_size=32, swiglu_alpha=1.3)
    meant = rewritten(plain, tmp_path / "meant", write_mxfp4(plain, tmp_path / "mxfp4"))
    folder = edited(tmp_path / "mxfp4", tmp_path / "model", {"dtype": "bfloat16"})
    set_bucket_bytes(monkeypatch, 4 * 50_000)
    monkeypatch.setattr(transports, "_DISK_BYTES", 4 * 100_000)
    with server(folder) as url:
        run_on(url, folder, {"rollout.sync": "disk"})
    assert_started_as(load_reference(meant), tmp_path / "run")


def test_a_server_that_cannot_follow_the_trainer_is_refused(forks, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("mistral"), tmp_path / "model")
    stock = Arguments(
        {"model_path": str(folder), "skip_tokenizer_init": True, "skip_server_warmup": True}, CPU_DEFAULTS
    )
    with forks(stock) as url:
        with pytest.raises(InputError, match=r"other sliding windows or norms\. Start it with .*launcher"):
            attach(url, folder, tmp_path)
        # No quantised model loads on a CPU, so the server's folder only claims to hold one.
        shutil.rmtree(folder)
        write_fp8(tiny_model("mistral"), folder)
        with pytest.raises(InputError, match="serves quantised weights, which a weight sync cannot replace"):
            attach(url, folder, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes", "ep"),
    [
        ("deepseek_v3", {}, 2),
        ("glm4_moe", {}, 2),
        ("gemma3", {"vision": True}, 1),
        ("qwen3_next", {"num_experts_per_tok": 4}, 1),
        ("qwen3_5_moe", {"vision": True}, 2),
    ],
)
def test_a_server_of_two_ranks_follows_the_trainer(family, changes, ep, tiny_model, server, run_on):
    folder = tiny_model(family, **changes)
    with server(folder, {"rollout.tp": 2, "rollout.ep": ep}) as url:
        run_on(url, folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes", "edits"),
    [*CASES[:19], *map(case, ("ling_lite", "ling_2", "qwen3", "qwen3_moe_all_routed")), case("qwen2", head_dim=12)],
)
def test_a_server_that_read_no_weights_follows_the_trainer(
    family, changes, edits, tiny_model, server, run_on, tmp_path
):
    """SGLang's random start fills some buffers too, and a sync restores only weights."""
    folder = edited(tiny_model(family, **changes), tmp_path / "model", edits)
    with server(folder, reads_files=False) as url:
        run_on(url, folder)


@contextmanager
def generating(urls, folder, new_tokens, replicas=1):
    """A generation with routes, on servers that have their starting weights."""
    with closing(Client([Server(url, replicas=replicas) for url in urls], 120, 120)) as client:
        limits = check_fit(client, client.on_all("/server_info"), open_model(folder), "group", needs_routes=True)
        parser = ReplyParser(Sampling(new_tokens, 1.0, routes=True), limits, "default")
        reader = mock.Mock(wraps=request_reply)
        generation = SGLangGeneration(client, parser, reader, 8, [Meter() for _ in urls])
        try:
            yield generation
        finally:
            generation.pause()


def all_replies(generation, count):
    replies = []
    wait_until(lambda: replies.extend(generation.poll()) or len(replies) == count)
    return replies


def assert_sampled_from(folder, replies):
    reference = load_reference(folder)
    for request, done in replies:
        logprobs, _, routing = response_distributions(reference, request.prompt_ids, done.ids)
        np.testing.assert_allclose(done.logprobs, logprobs.detach(), atol=1e-4)
        np.testing.assert_array_equal(np.sort(done.routes), np.sort(routes_of(routing)))


def replicas(family, slow=True, nodes=1, tp=2, ep=2, **changes):
    layout = {"rollout.tp": tp, "rollout.dp": 2, "rollout.ep": ep}
    return pytest.param(family, changes, layout, nodes, id=family, marks=[pytest.mark.slow] if slow else [])


@pytest.mark.parametrize(
    ("family", "changes", "layout", "nodes"),
    [
        replicas("deepseek_v3", slow=False, nodes=2),
        replicas("qwen3_moe_all_routed", tp=4),
        replicas("qwen3", ep=1),
        replicas("qwen2_moe", head_dim=12),
        replicas("ling_2"),
        replicas("glm4_moe"),
        replicas("glm4_moe_lite"),
        replicas("gpt_oss", ep=1),
        replicas("qwen3_next"),
        replicas("qwen3_5_moe"),
    ],
)
def test_attention_replicas_follow_the_trainer(family, changes, layout, nodes, tiny_model, server, run_on, tmp_path):
    folder = tiny_model(family, **changes)
    with server(folder, layout, nodes) as url:
        if family == "deepseek_v3":
            with generating([url], folder, 12, replicas=2) as generation:
                generation.add([Request(np.arange(5, 12, dtype=np.int32), seed) for seed in range(2)])
                first, second = (done.ids.tolist() for _, done in all_replies(generation, 2))
                assert first != second  # Each is a replica's first sample.
                client = generation.client
                body = {"input_ids": [5], "sampling_params": {"max_new_tokens": 1}}
                for replica in (1, 1, 0):
                    reply = client.start(client.send(client.servers[0].replica(replica), "/generate", body)).result()
                    assert reply["meta_info"]["dp_rank"] == replica
            with pytest.raises(InputError, match=r"rollout\.dp is 4, but .* has attn_dp_size=2"):
                generating([url], folder, 1, replicas=4).__enter__()
        run_on(url, folder, layout)
    assert_started_as(load_reference(folder), tmp_path / "run")


@pytest.fixture
def small_cache(tiny_model, server):
    """A server whose cache holds two responses of 110 tokens only until each has about 60. It then retracts one."""
    folder = tiny_model("qwen3_moe_all_routed")
    with server(folder, max_total_tokens=130) as url:
        yield folder, url


def two_prompts(first=0):
    return [Request(np.arange(start, start + 5, dtype=np.int32), 0) for start in (first + 5, first + 15)]


def test_a_retracted_request_keeps_its_tokens_and_routes(small_cache):
    folder, url = small_cache
    with generating([url], folder, 110) as generation:
        withheld = []

        async def lose_routes_after_a_retraction(*arguments):
            reply = await request_reply(*arguments)
            if not reply.retractions:
                return reply
            withheld.append(reply.routes)
            return replace(reply, routes=None)

        generation.reply_reader.side_effect = lose_routes_after_a_retraction
        generation.add(two_prompts())
        replies = all_replies(generation, 2)
        assert_sampled_from(folder, replies)
        np.testing.assert_array_equal(withheld, [replies[1][1].routes])  # So SGLang's own were right too.
        usage = generation.meters[0].read()
        assert (usage.requests, usage.retractions, usage.prefix_tokens) == (2, 1, 10)
        generation.reply_reader.side_effect = None
        client = generation.client
        client.on_all("/slow_down", {"forward_sleep_time": 0.04})
        generation.add(two_prompts(20))

        def one_is_retracted():
            [load] = client.on_all("/v1/loads")[0]["loads"]
            return load["num_waiting_reqs"] == 1 and load["num_total_tokens"] > 110

        wait_until(one_is_retracted, 60)
        replies = generation.pause()
    # SGLang passes on a waiting request's tokens in fifties.
    retracted, running = sorted(len(done.ids) for _, done in replies)
    assert retracted == 50 < running
    assert_sampled_from(folder, replies)


def test_a_request_that_waits_in_a_full_server_goes_on_in_another(small_cache, server, monkeypatch):
    folder, url = small_cache
    monkeypatch.setattr("rollout.sglang.generation._LOAD_SECONDS", 0.05)
    with server(folder) as roomy, generating([url, roomy], folder, 110) as generation:
        client = generation.client
        client.start_on_each("/slow_down", [{"forward_sleep_time": 0.04}, {"forward_sleep_time": None}]).result()
        generation.add(two_prompts() + two_prompts(20))
        replies = all_replies(generation, 4)
        usage = generation.meters[0].read()
    continued = [(call.args[1].url, len(call.args[2].so_far)) for call in generation.reply_reader.call_args_list]
    [(destination, kept)] = [each for each in continued if each[1]]
    assert destination == roomy and kept >= 50
    assert usage.queued > 0 and 0.2 < usage.cache_use / usage.load_reports < 1
    assert [len(done.ids) for _, done in replies] == [110] * 4
    assert_sampled_from(folder, replies)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe", "glm4_moe_lite", "qwen3_next", "qwen3_5_moe", "ling_2"])
def test_a_server_starts_on_files_with_a_prediction_layer(family, tiny_model, server, run_on, tmp_path):
    folder = with_prediction_layer(tiny_model(family), tmp_path / "model")
    assert reads_weight_files(open_model(folder))
    with server(folder) as url:
        run_on(url, folder)


@pytest.mark.slow
def test_a_runs_own_server_of_a_quantized_model_sleeps_and_wakes(fp8, run_on, tmp_path):
    folder, meant = fp8
    run_on(None, folder, {"rollout.sync": "ipc", "rollout.offload": True})
    assert_started_as(load_reference(meant), tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize(("family", "changes", "tp"), [("gpt_oss", {}, 2), ("gemma3", {"vision": True}, 1)])
def test_a_first_sync_restores_what_a_runs_own_server_loaded(family, changes, tp, tiny_model, run_on):
    run_on(None, tiny_model(family, **changes), {"rollout.sync": "ipc", "rollout.tp": tp})


@pytest.mark.slow
def test_a_server_of_the_users_own_starts_unquantized(forks, fp8, run_on, tmp_path):
    folder, meant = fp8
    with forks(["--model-path", str(folder), "--dtype", "float32", "--skip-server-warmup"]) as url:
        run_on(url, folder)
    assert_started_as(load_reference(meant), tmp_path / "run")


@pytest.mark.slow
def test_fused_experts_are_evaluated_as_by_the_embedded_engine(tiny_model, settings, tmp_path):
    fused = tmp_path / "fused"
    AutoModelForCausalLM.from_pretrained(tiny_model("qwen3_moe_all_routed")).save_pretrained(
        fused, save_original_format=False
    )
    write_tokenizer(fused)
    common = [f"data.eval={settings['data.train']}", f"reward.name={settings['reward.name']}", "reward.workers=1"]
    common += ["rollout.max_new_tokens=4", "evaluation.max_prompts=3", "evaluation.temperature=0"]
    common += ["model.dtype=float32", f"trainer.output_dir={tmp_path}/run"]
    for engine in ("embedded", "sglang"):
        assert command("eval", fused, *common, f"rollout.engine={engine}").returncode == 0
    embedded, served = sorted(tmp_path.glob("run/eval/*/responses.jsonl"))
    assert served.read_text() == embedded.read_text()
