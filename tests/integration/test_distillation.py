"""Whole runs of distillation. tests/cluster/test_method_layouts.py checks its updates against plain autograd."""

import json
import logging
import os
import shutil
import signal
import threading
from contextlib import closing, contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_rl.batching.examples import Example
from megatron_rl.checkpoints import files
from megatron_rl.config import load_config
from megatron_rl.config.stages import stage_configs
from megatron_rl.config.teacher import TeacherConfig
from megatron_rl.policy.served_teacher import ServedTeacher
from megatron_rl.rewards.service import Service
from megatron_rl.tools.doctor.services import check_served_teacher
from megatron_rl.trainer.job import train
from megatron_rl.utils.errors import ConfigError, Stopped, TrainingError
from moe.errors import InputError
from rollout.types import Sample
from tests.integration.test_guides import follow, metric  # noqa: F401 - follow is a fixture
from tests.support import tiny
from tests.support.forked import training_codes
from tests.support.harness import assert_same_run, command, configure, read_rows, snapshot, start_policy, write_rows
from tests.support.method_references import ReferenceDistill, assert_same_model, sampled_distributions
from tests.support.references import load_reference, response_logprobs, stored_tensors
from tests.support.tool_chats import assistant, user
from tests.support.trees import branching_samples

pytestmark = pytest.mark.long

DENSE = "llama_linear_rope"
SGD = {"optimizer": {"name": "sgd", "lr": 0.3, "clip_grad": 0.5}}
NOWHERE = "http://teacher.invalid:1"
"""For configs that are only validated."""


@pytest.fixture
def teacher(tiny_model):
    return str(tiny_model("qwen3", num_hidden_layers=2))


@pytest.fixture
def distil(teacher):
    return {"algorithm.name": "distill", "teacher.path": teacher, "reward.name": "auto"}


@contextmanager
def serving(folder, fault=lambda number: None):
    """Answers as SGLang does, from transformers' model. tests/cluster/test_sglang.py asks a real server.

    `fault` gets each request's number, and may give a status and a reply in place of the right ones.
    """
    model = load_reference(folder)
    requests = []
    one_at_a_time = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self._reply(200, {"model_path": str(folder)})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            ids = body["input_ids"]
            with one_at_a_time:
                requests.append(ids)
                if reply := fault(len(requests)):
                    return self._reply(*reply)
                scores = [None, *response_logprobs(model, ids[:1], ids[1:]).tolist()]
            entries = [[score, token, None] for score, token in zip(scores, ids, strict=True)]
            entries = entries[body["logprob_start_len"] :]
            entries[0][0] = None
            return self._reply(200, {"meta_info": {"input_token_logprobs": entries}})

        def _reply(self, status, content):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

        def handle_error(self, *_):
            """A run that stops drops its connections."""

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_killed_run_ends_as_an_unbroken_one(tiny_model, settings, distil, tmp_path):
    settings |= distil | {"trainer": {"steps": 5, "save_every": 2}, "optimizer.lr": 0.01}
    folder = tiny_model("qwen3_moe", num_hidden_layers=2)
    config = configure(folder, settings)
    assert training_codes(config, 1, fate=(40, None)) == {-signal.SIGKILL}
    assert 0 < len(read_rows(tmp_path / "run/metrics.jsonl")) < 5 and any(tmp_path.glob("run/checkpoints/step_*"))
    train(config)
    train(configure(folder, settings | {"trainer.output_dir": tmp_path / "unbroken"}))
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_rows_need_no_answers_and_saved_rollouts_no_rewards(trained, distil, tmp_path, caplog):
    metrics = trained(distil | {"rollout.save": True}, DENSE)
    assert all(row["teacher/kl"] == pytest.approx(row["train/loss"]) and row["train/loss"] > 0.1 for row in metrics)
    assert not [name for name in metrics[0] if "reward" in name or "advantage" in name]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert command("report", tmp_path / "run").returncode == 0
    page = (tmp_path / "run/report.html").read_text()
    assert "KL to the teacher" in page and "Rewards tie" not in page

    rows = read_rows(tmp_path / "run/rollouts/step_000001.jsonl")
    saved = write_rows(tmp_path / "saved.jsonl", [{k: v for k, v in row.items() if k != "reward"} for row in rows])
    replay = {"rollout": {"engine": "replay", "replay_path": str(saved)}, "trainer.output_dir": tmp_path / "replay"}
    assert trained(distil | replay, DENSE)[0]["teacher/kl"] == pytest.approx(metrics[0]["teacher/kl"])


def test_no_tensor_holds_a_packs_logits(tiny_model, distil):
    class WidestLogits(TorchDispatchMode):
        rows = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            if torch.is_tensor(result) and result.dim() == 2 and result.shape[1] == tiny.VOCABULARY:
                self.rows = max(self.rows, 0 if result._is_view() or function.is_view else len(result))
            return result

    policy = start_policy(configure(tiny_model(DENSE), distil | {"trainer.head_chunk_tokens": 8}))
    with WidestLogits() as widest:
        metrics = policy.train(policy.compute_advantages(tiny.random_samples()).mini_batches).metrics
    assert widest.rows == 8 and metrics["train/tokens"] > 50


def test_each_teacher_runs_over_its_own_rows_alone(trained, distil, teacher, tiny_model, tmp_path):
    rows = [{"prompt": f"say {n}" + " plus" * (n % 2), "data_source": ("math", "code/py")[n % 2]} for n in range(8)]
    del distil["teacher.path"]
    distil |= {"data.train": write_rows(tmp_path / "mixed.jsonl", rows), "rollout.prompts": 8, "trainer.steps": 1}
    distil["teacher"] = [{"path": teacher, "match": "code/*"}, {"path": str(tiny_model(DENSE))}]
    fed = {}

    def count(module, arguments, _):
        if type(module).__name__ == "VocabParallelEmbedding":
            fed[module] = fed.get(module, 0) + arguments[0].numel()

    with torch.nn.modules.module.register_module_forward_hook(count):
        [metrics] = trained(distil | {"rollout.save": True}, DENSE)
    first, second, policy = fed.values()
    assert first + second == policy
    # The second teacher is the policy's own starting model.
    assert metrics["teacher/1/kl"] > 0.1 and abs(metrics["teacher/2/kl"]) < 1e-6
    assert metrics["teacher/1/tokens"] == 16 * metrics["data_source/code/py/length"]

    replay = {"engine": "replay", "replay_path": str(tmp_path / "run/rollouts")}
    [replayed] = trained(distil | {"rollout": replay, "trainer.output_dir": tmp_path / "replay"}, DENSE)
    assert replayed["teacher/1/kl"] == pytest.approx(metrics["teacher/1/kl"])

    distil["teacher"][1]["match"] = "maths"
    with pytest.raises(ConfigError, match="no teacher matches the rows whose data_source is 'math'"):
        trained(distil | {"trainer.output_dir": tmp_path / "other"}, DENSE)
    assert not (tmp_path / "other").exists()


def test_beside_sft_the_term_covers_the_datas_replies(trained, teacher, tmp_path):
    rows = write_rows(tmp_path / "replies.jsonl", [{"prompt": "say 1", "response": "1 2 3", "data_source": "x"}] * 2)
    sft = {"algorithm.name": "sft", "data.train": rows, "sft.batch_size": 2, "trainer.steps": 1, "reward.name": "auto"}
    [plain] = trained(sft, DENSE)
    with_teacher = {"algorithm.distill_coef": 0.5, "teacher": {"path": teacher, "match": "x"}, "model.lora.rank": 2}
    [both] = trained(sft | with_teacher | {"trainer.output_dir": tmp_path / "both"}, DENSE)
    assert both["teacher/kl"] > 0.1
    assert both["train/loss"] == pytest.approx(plain["train/loss"] + 0.5 * both["teacher/kl"])


def test_a_served_teacher_beside_a_local_one_matches_plain_autograd(tiny_model, teacher, tmp_path):
    folder = tiny_model(DENSE)
    served = tiny_model("qwen3_moe", num_hidden_layers=2)
    samples = [replace(each, data_source=str(each.group % 2)) for each in branching_samples(0)]
    with serving(served) as url:
        teachers = [{"path": str(served), "url": url, "match": "0"}, teacher]
        config = configure(folder, SGD | {"algorithm.name": "distill", "teacher": teachers})
        with closing(start_policy(config)) as policy:
            metrics = policy.train(policy.compute_advantages(samples).mini_batches).metrics
    reference = ReferenceDistill(folder, config)
    wanted = reference.step(samples)
    assert {key: metrics[key] for key in wanted} == pytest.approx(wanted, rel=2e-5) and len(wanted) == 5
    assert_same_model(snapshot(policy), reference, folder, tmp_path)


def test_a_served_teachers_estimate_has_the_exact_gradient_as_its_mean(tiny_model):
    """With every possible token as a response, each weighted by its probability."""
    folder = tiny_model(DENSE, vocab_size=12)
    served = tiny_model("qwen3", vocab_size=12)
    prompt = np.array([1, 5, 7], "int32")
    samples = [Sample(0, prompt, np.array([token], "int32"), 0.0) for token in range(12)]
    chances = sampled_distributions(load_reference(folder), samples[0], 1.0)[0].exp().tolist()

    def weights_after_update(**teacher):
        policy = start_policy(configure(folder, SGD | {"algorithm.name": "distill", "teacher": teacher}))
        with closing(policy):
            [examples] = policy.compute_advantages(samples).mini_batches
        policy.train([[replace(each, weight=chance) for each, chance in zip(examples, chances, strict=True)]])
        return snapshot(policy)

    with serving(served) as url:
        estimated = weights_after_update(url=url)
    torch.testing.assert_close(estimated, weights_after_update(path=str(served)), atol=1e-6, rtol=0)


def test_a_checkpoint_as_the_teacher_is_verified_but_not_by_each_rank_alone(trained, tmp_path):
    trained({"trainer.steps": 1}, DENSE)
    checkpoint = tmp_path / "run/checkpoints/step_000001"
    [values] = checkpoint.glob("tensors/*.distcp")
    distil = {"algorithm.name": "distill", "teacher.path": checkpoint, "trainer.steps": 1}
    with mock.patch.object(files, "_checksum", wraps=files._checksum) as whole_file_checksum:
        trained(distil | {"trainer.output_dir": tmp_path / "student"}, DENSE)
    assert mock.call(values) not in whole_file_checksum.call_args_list
    content = bytearray(values.read_bytes())
    content[len(content) // 2] ^= 1
    values.write_bytes(content)
    with pytest.raises(InputError, match=r"is damaged: .*fails its checksum"):
        trained(distil | {"trainer.output_dir": tmp_path / "refused"}, DENSE)


def teacher_readers():
    return [each for each in psutil.Process().children() if "megatron_rl.workers.teacher_readers" in each.cmdline()]


def test_readers_parse_a_served_teachers_replies_and_outlast_a_step_and_a_death(tiny_model, monkeypatch):
    served = tiny_model("qwen3", num_hidden_layers=2)
    samples = tiny.random_samples(groups=2, group_size=2)
    examples = [Example(each, each.size) for each in samples]
    model = load_reference(served)
    wanted = np.concatenate([response_logprobs(model, each.prompt_ids, each.response_ids) for each in samples])
    earlier = set(teacher_readers())
    monkeypatch.setattr("megatron_rl.workers.reader_pool.usable_cores", lambda: 8)
    monkeypatch.setattr(Service, "request", None)  # This process can make no request, and so gets no reply.

    def fault(number):
        if number == 5:  # The second step's first request.
            first_readers[0].kill()
        return has_broken.is_set() and (200, {"meta_info": {"input_token_logprobs": []}})

    has_broken = threading.Event()
    with serving(served, fault) as url, closing(ServedTeacher(TeacherConfig(path=str(served), url=url))) as teacher:
        assert np.concatenate(teacher.log_probs(examples)) == pytest.approx(wanted, abs=1e-5)
        first_readers = list(set(teacher_readers()) - earlier)
        assert np.concatenate(teacher.log_probs(examples)) == pytest.approx(wanted, abs=1e-5)
        assert [each.is_running() for each in first_readers[1:]] == [True]
        has_broken.set()
        with pytest.raises(TrainingError, match=f"the teacher at {url} scored 0 of"):
            teacher.log_probs(examples)
        assert set(teacher_readers()) <= earlier


def test_a_run_whose_teacher_fails_saves_and_goes_on(trained, tiny_model, tmp_path):
    """Even with PRIME, whose reward model learns before the policy does."""
    served = tiny_model("qwen3", num_hidden_layers=2)
    distil = {"algorithm": {"name": "prime", "filter": "none", "distill_coef": 1, "process_reward": {"lr": 0.01}}}
    with serving(served, lambda number: number > 9 and (400, {})) as url, pytest.raises(TrainingError) as failure:
        trained(distil | {"teacher.url": url})
    assert f"the teacher at {url} answered with status 400" in str(failure.value)
    assert (tmp_path / "run/checkpoints/step_000001").is_dir()
    earlier = set(teacher_readers())
    with serving(served) as url:
        trained(distil | {"teacher.url": url})
        trained(distil | {"teacher.url": url, "trainer.output_dir": tmp_path / "unbroken"})
    assert set(teacher_readers()) <= earlier
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_signal_is_heard_while_the_teacher_hangs(trained, tiny_model, tmp_path):
    has_stopped = threading.Event()

    def hang(number):
        if number == 10:  # The probe and step 1 take nine requests.
            os.kill(os.getpid(), signal.SIGTERM)
            has_stopped.wait(60)

    with serving(tiny_model("qwen3", num_hidden_layers=2), hang) as url:
        with pytest.raises(Stopped):
            trained({"algorithm.name": "distill", "teacher.url": url}, DENSE)
        has_stopped.set()
    assert [path.name for path in tmp_path.glob("run/checkpoints/step_*")] == ["step_000001"]


@pytest.mark.parametrize(
    ("status", "reply", "message"),
    [
        (401, {"error": "Unauthorized"}, "put its key in TEACHER_API_KEY"),
        (404, {"detail": "Not Found"}, "must be the address of an SGLang server"),
        (200, "<html>", "gave a reply of another form"),
        (200, {"meta_info": {"input_token_logprobs": [[None], [[-1, -2]]]}}, "gave a reply of another form"),
        (200, {"meta_info": {"input_token_logprobs": [[None], [7.5]]}}, "positive or not finite"),
        (200, {"meta_info": {"input_token_logprobs": [[None], [None]]}}, "positive or not finite"),
        (200, {"meta_info": {"input_token_logprobs": []}}, "scored 0 of 1 tokens"),
    ],
)
def test_a_server_that_does_not_score_says_why(tiny_model, status, reply, message):
    served = tiny_model("qwen3", num_hidden_layers=2)
    with serving(served, lambda _: (status, reply)) as url, pytest.raises(TrainingError, match=message):
        check_served_teacher(TeacherConfig(url=url, retries=0))


def test_several_updates_and_epochs_match_plain_autograd(tiny_model, distil, tmp_path):
    folder = tiny_model(DENSE)
    config = configure(folder, distil | SGD | {"algorithm.updates_per_rollout": 4, "algorithm.epochs": 2})
    samples = tiny.random_samples(groups=2, group_size=2)
    policy = start_policy(config)
    policy.train(policy.compute_advantages(samples).mini_batches)
    reference = ReferenceDistill(folder, config)
    for mini_batch in [samples[:2], samples[2:]] * 2:
        reference.step(mini_batch)
    assert_same_model(snapshot(policy), reference, folder, tmp_path)


@pytest.mark.parametrize("name", ["ppo", "mpo", "dpo", "prime"])
def test_distill_coef_adds_the_kls_gradient_to_any_algorithms(tiny_model, teacher, tmp_path, name):
    folder = tiny_model(DENSE)
    samples = tiny.random_samples(groups=2, group_size=2)
    unclipped = {"optimizer.name": "sgd", "optimizer.lr": 0.1, "optimizer.clip_grad": 1e9}

    def updated(settings):
        policy = start_policy(configure(folder, unclipped | {"algorithm.name": name} | settings))
        policy.train(policy.compute_advantages(samples).mini_batches)
        return snapshot(policy)

    # The KL's own update, at half the rate, starts from the same weights.
    only_kl = {"algorithm.name": "distill", "teacher": teacher, "optimizer.lr": 0.05}
    reference = ReferenceDistill(folder, configure(folder, unclipped | only_kl))
    reference.step(samples)
    start = stored_tensors(folder)
    plain = updated({})
    both = updated({"algorithm.distill_coef": 0.5, "teacher": teacher})
    assert_same_model({key: start[key] + both[key] - plain[key] for key in both}, reference, folder, tmp_path)


def test_an_sft_files_chats_give_their_prompts(tmp_path, caplog):
    chat = [user("say 1"), assistant("1"), user("say 2"), assistant("2")]
    file = write_rows(tmp_path / "chats.jsonl", [{"messages": chat}] * 2)
    shown = command("data", "show", file, "algorithm.name=distill", "teacher.path=unused")
    assert [json.loads(line)["messages"] for line in shown.stdout.splitlines()] == [chat[:3]] * 2
    assert caplog.text.count("last reply is left out") == 1


def test_score_gives_no_reward_to_a_row_that_nothing_grades(tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", [{"prompt": "say 1", "response": "1"}])
    output = command("score", file, "algorithm.name=distill", "teacher.path=unused")
    assert (output.returncode, output.stdout) == (2, "") and "line 1: the row has no answer" in output.stderr


def test_teachers_that_cannot_teach_are_refused_before_the_run_begins(trained, distil, tiny_model, teacher, tmp_path):
    swapped = shutil.copytree(teacher, tmp_path / "swapped")
    tokenizer = json.loads((swapped / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"say": 7, "plus": 6}
    (swapped / "tokenizer.json").write_text(json.dumps(tokenizer))
    for path, message in [
        (swapped, "has another vocabulary than .*: id 6 is 'plus', not 'say', 7 is 'say', not 'plus'"),
        ("builtin:tiny-moe", "has another vocabulary"),
        (tiny_model("qwen3", vocab_size=12), "its embedding has only 12 of the 909 tokens"),
        (tiny_model("qwen3", max_position_embeddings=8), "has 8 positions, and a sample may have"),
    ]:
        with pytest.raises(ConfigError, match=message):
            trained(distil | {"teacher.path": path}, DENSE)
    with pytest.raises(ConfigError, match="no row has that field"):
        trained(distil | {"teacher.match": "math"}, DENSE)
    with serving(swapped) as url, pytest.raises(ConfigError, match="has another vocabulary"):
        trained(distil | {"teacher.path": None, "teacher.url": url}, DENSE)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"teacher.path": "big"}, "teacher has no effect without algorithm.name=distill or algorithm.distill_coef"),
        ({"teacher.path": "big", "stages": [{"name": "a"}]}, "teacher has no effect, since no stage"),
        ({"algorithm.distill_coef": 1}, "distillation needs teacher.path"),
        ({"algorithm.name": "distill", "teacher.match": "x"}, "a teacher needs teacher.path or teacher.url"),
        ({"algorithm.name": "distill", "teacher": ["a", "b"]}, "all but the last one need teacher.match"),
        ({"algorithm": {"name": "distill", "distill_coef": 1}, "teacher": "a"}, "distill_coef has no effect"),
        ({"algorithm": {"name": "distill", "correction": "tis"}, "teacher": "a"}, "correction has no effect"),
        ({"algorithm.name": "distill", "teacher.url": NOWHERE, "rollout.temperature": 0.7}, "rollout.temperature=1"),
        ({"algorithm.name": "distill", "teacher": NOWHERE}, f"write teacher.url={NOWHERE}"),
        (
            {"algorithm.name": "distill", "teacher.url": NOWHERE, "rollout": {"engine": "sglang", "urls": NOWHERE}},
            "the policy's weights would replace the teacher's",
        ),
        ({"algorithm": {"name": "sft", "distill_coef": 1}, "teacher.url": NOWHERE}, "sft samples none"),
    ],
)
def test_keys_that_do_not_fit_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        configure("unused", settings)


def test_only_the_stages_that_distil_get_the_teacher():
    stages = [
        {"name": "a"},
        {"name": "b", "algorithm": {"name": "distill"}},
        {"name": "c", "algorithm": {"distill_coef": 1}},
    ]
    config = configure("unused", {"teacher.path": "big", "stages": stages})
    assert [len(each.teacher) for each in stage_configs(config)] == [0, 1, 1]


def test_the_guide_learns(follow):  # noqa: F811
    follow("distil-from-a-teacher.md")
    kl = metric("student", "teacher/kl")
    before, after = metric("student", "eval/reward")
    assert kl[-1] < kl[0] / 4 and before < 0.1 and after > 0.5
    changed = load_config("runs/student/config.yaml", ["teacher.match=*"])
    assert changed.teacher[0].path.endswith("runs/teacher/hf")
    assert command("eval", "runs/student").returncode == 0
