"""Checks that run a tiny model through the trainer, the engine and a checkpoint, with the code that a run uses."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from megatron_rl.batching.examples import Example
from megatron_rl.config.messages import validated
from megatron_rl.config.text import Tree, merge
from megatron_rl.policy.policy import Policy
from megatron_rl.policy.weight_sync import WeightSync
from megatron_rl.runtime.run_spec import RunSpec, resolve_run_spec
from megatron_rl.tools.doctor.checkup import CheckFailed
from megatron_rl.tools.doctor.miniature import write_miniature
from megatron_rl.tracking.run_folder import RunFolder
from megatron_rl.trainer.checkpoint_writer import CheckpointWriter
from megatron_rl.trainer.engines import embedded_engine, policy_and_engine
from megatron_rl.workers.group import WorkerGroup
from moe.opening import open_model
from rollout.engine import Engine
from rollout.types import Floats, Request, Sample, Sampling

_PROMPT_TOKENS = 24
_RESPONSE_TOKENS = 16
_GROUP_SIZE = 2
# Routes are replayed, so that rounding cannot change them. The rate lifts an update well above bf16's rounding.
_ONE_UPDATE: Tree = {
    "router": {"replay": "rollout"},
    "parallel": {"distributed_optimizer": False},
    "optimizer": {"name": "sgd", "lr": 30.0, "eps": 1e-8, "clip_grad": 1.0},
}


class _Limits(NamedTuple):
    logprob: float
    """Of the mean difference. One token whose experts differ can be far off by itself."""
    gradient: float


_FP32 = _Limits(1e-3, 0.01)
_BF16 = _Limits(0.05, 0.1)
_FP8 = _Limits(0.2, 0.3)
_QUANTIZED: dict[str | None, _Limits] = {"fp8": _FP8, "bf16": _BF16}


class _Update(NamedTuple):
    logprobs: Floats
    norm: float
    change: torch.Tensor


class Trials:
    """Call the checks in order: each builds on those before."""

    def __init__(self, settings: Tree, workers: WorkerGroup, scratch: Path, cleanup: ExitStack) -> None:
        paths = {"model": {"path": str(scratch / "model")}, "trainer": {"output_dir": scratch}}
        self._settings = merge(settings, paths)
        self._workers = workers
        self._cleanup = cleanup
        write_miniature(validated(self._settings), scratch / "model")
        self.run_spec = self._resolve(self._settings)
        is_fp32 = self.run_spec.dtype == torch.float32
        self._limits = _FP8 if self.run_spec.config.model.megatron.fp8 else _FP32 if is_fp32 else _BF16

    def plain_layers(self) -> str:
        """In fp32 under the layout, against transformers in this process."""
        settings = self._settings | {"model": {"path": self._settings["model"]["path"]}, "rollout": {}}
        plain = self._resolve(merge(settings, _ONE_UPDATE | {"model": {"dtype": "float32", "backend": "torch"}}))
        policy = Policy(plain, self._workers)
        engine = embedded_engine(plain)
        engine.load_weights(policy.weights())
        self._samples = self._generate(engine)
        self._plain = _update(policy, self._samples)
        logprobs, norm = _by_transformers(plain.model.path, self._samples)
        gap = _gap(self._plain.logprobs, logprobs)
        error = abs(self._plain.norm / norm - 1)
        return _within("against transformers", {"log-probs": gap, "gradient norm": error}, _FP32)

    def fast_layers(self) -> str:
        """The config's backend, type and Megatron options, against the plain layers."""
        run_spec = self._resolve(merge(self._settings | {"rollout": {}}, _ONE_UPDATE))
        fast = _update(Policy(run_spec, self._workers), self._samples)
        plain = self._plain
        error = max(_relative(fast.change, plain.change), abs(fast.norm / plain.norm - 1))
        figures = {"log-probs": _gap(fast.logprobs, plain.logprobs), "gradient": error}
        return _within(f"{run_spec.dtype_name} against the plain layers in float32", figures, self._limits)

    def engine(self) -> str:
        run_spec = self.run_spec
        folder = RunFolder(self.run_spec.config)
        self._workers.stop_actors()
        self._policy, engine = self._cleanup.enter_context(policy_and_engine(run_spec, self._workers, folder, 0))
        self._weight_sync = WeightSync(self._policy, engine, run_spec.offload)
        return self._match(f"{run_spec.config.rollout.engine} against the trainer")

    def weight_sync(self) -> str:
        samples = self._samples
        rollout = self.run_spec.config.rollout
        self._policy.train([_examples(samples)])
        moved = _gap(np.concatenate(self._policy.log_probs(samples)), _sampled_logprobs(samples))
        if not moved > 2 * _QUANTIZED.get(rollout.quantization, self._limits).logprob:
            raise CheckFailed(f"an update moved the log-probs by only {moved:.1e}, so a lost sync would not show")
        transport = f"by {self.run_spec.sync_transport}" if rollout.starts_servers else "in process"
        return self._match(f"{transport}, after an update that moved log-probs by {moved:.2f}")

    def checkpoint(self) -> str:
        policy = self._policy
        folder = RunFolder(self.run_spec.config)
        examples = [_examples(self._samples)]
        writer = CheckpointWriter(self.run_spec, policy, folder, {}, {"policy": policy})
        writer.begin(1, None)
        writer.finish()
        saved = _weights(policy)
        policy.train(examples)
        change = _weights(policy) - saved
        if not (checkpoint := folder.checkpoints.first_intact(folder.checkpoints.steps(), self._workers.find_damage)):
            raise CheckFailed("no whole checkpoint was written. The warning above says why")
        writer.restore(checkpoint)
        if not torch.equal(_weights(policy), saved):
            raise CheckFailed("the weights that were loaded are not those that were saved")
        policy.train(examples)
        error = _relative(_weights(policy) - saved, change)
        return _within("the weights came back exactly", {"the next update": error}, [self._limits.gradient])

    def _resolve(self, settings: Tree) -> RunSpec:
        config = validated(settings)
        workers = self._workers
        return resolve_run_spec(config, open_model(config.model.path), workers.hardware()[0], workers.ranks)

    def _match(self, subject: str) -> str:
        self._weight_sync.push()
        self._samples = samples = self._generate(self._weight_sync.engine)
        self._weight_sync.sleep_engine()
        gaps = np.abs(np.concatenate(self._policy.log_probs(samples)) - _sampled_logprobs(samples))
        by_group = gaps.reshape(-1, _GROUP_SIZE * _RESPONSE_TOKENS).mean(1)
        figures = {"log-probs": float(by_group.mean()), "the worst group": float(by_group.max())}
        limit = (self._limits if self.run_spec.engine_dtype == self.run_spec.dtype else _BF16).logprob
        if quantization := self.run_spec.config.rollout.quantization:
            limit = max(limit, _QUANTIZED[quantization].logprob)
        # The worst group has a limit of its own, since one bad engine among hundreds would vanish in the mean.
        return _within(subject, figures, [limit, 4 * limit])

    def _generate(self, engine: Engine) -> list[Sample]:
        """A group for each data-parallel rank and for each of the engines' replicas, so that none idles."""
        rollout = self.run_spec.config.rollout
        shape = (max(4, self.run_spec.packing.ranks, rollout.engines * rollout.dp), _PROMPT_TOKENS)
        prompts = np.random.default_rng(0).integers(256, size=shape, dtype=np.int32).repeat(_GROUP_SIZE, 0)
        requests = [Request(prompt, seed, number=seed // _GROUP_SIZE) for seed, prompt in enumerate(prompts)]
        done = engine.generate(requests, Sampling(_RESPONSE_TOKENS, 1.0, routes=True))
        return [
            Sample(request.number, request.prompt_ids, each.ids, 1.0, each.logprobs, routes=each.routes)
            for request, each in zip(requests, done, strict=True)
        ]


def _examples(samples: Sequence[Sample]) -> list[Example]:
    """Their gradient is that of the mean negative log-prob."""
    tokens = sum(sample.size for sample in samples)
    return [Example(sample, sample.size, advantage=1.0, weight=1 / tokens) for sample in samples]


def _update(policy: Policy, samples: Sequence[Sample]) -> _Update:
    logprobs = np.concatenate(policy.log_probs(samples))
    before = _weights(policy)
    norm = policy.train([_examples(samples)]).metrics["train/grad_norm"]
    return _Update(logprobs, norm, _weights(policy) - before)


def _by_transformers(folder: Path, samples: Sequence[Sample]) -> tuple[Floats, float]:
    from transformers import AutoModelForCausalLM
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.from_numpy(np.stack([np.append(each.prompt_ids, each.response_ids) for each in samples])).long()
    logits = model(ids[:, :-1]).logits[:, _PROMPT_TOKENS - 1 :]
    logprobs = logits.log_softmax(-1).gather(-1, ids[:, _PROMPT_TOKENS:, None]).flatten()
    gradients = torch.autograd.grad(-logprobs.mean(), list(model.parameters()))
    return logprobs.detach().numpy(), float(torch.nn.utils.get_total_norm(gradients))


def _weights(policy: Policy) -> torch.Tensor:
    tensors = {name: each.to("cpu", torch.float32, copy=True) for bucket in policy.weights() for name, each in bucket}
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def _sampled_logprobs(samples: Sequence[Sample]) -> Floats:
    return np.concatenate([sample.logprobs for sample in samples if sample.logprobs is not None])


def _gap(first: Floats, second: Floats) -> float:
    return float(np.abs(first - second).mean())


def _relative(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


def _within(subject: str, differences: dict[str, float], limits: Sequence[float]) -> str:
    for (name, difference), limit in zip(differences.items(), limits, strict=False):
        if not difference <= limit:
            raise CheckFailed(f"{subject}: {name} off by {difference:.2g}, where at most {limit:g} is rounding")
    return f"{subject}: " + ", ".join(f"{name} off by {each:.1g}" for name, each in differences.items())
