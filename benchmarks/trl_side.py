"""TRL's time on one workload of versus_trl.py. It can run in an environment that has vLLM and lacks megatron-rl."""

import copy
import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import trl
from datasets import Dataset
from transformers import AutoTokenizer, LogitsProcessorList, TrainerCallback
from workloads import LORA_ALPHA, WORKLOADS, Job, describe_response, end_on_time, read_rows, reward, summarize

LORA_MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
CONTINUOUS_BATCHING = {"page_size": 32, "num_blocks": 512, "max_batch_tokens": 256}
VLLM_CACHE_BYTES = 1 << 30
VLLM_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # Otherwise it may keep a core back, also from the trainer.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}

ForcedLengths = Callable[[], list[int] | None]
"""Gives the lengths of the current step's responses, or None if the model chooses them."""


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Recorder(TrainerCallback):
    """Times each step and grades its responses. The first entry of each list is the warm-up's."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.rows = read_rows(Path(job.folder, "prompts.jsonl"))
        self.step_start = 0.0
        self.seconds: list[float] = []
        self.generation_seconds: list[float] = []
        self.responses: list[list[dict[str, Any]]] = []

    def forced_lengths(self) -> list[int] | None:
        step = len(self.seconds)
        return self.job.lengths(step) if self.job.forces_lengths(step) else None

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.step_start = now()

    def rewards(
        self, completions: list[Any], completion_ids: list[list[int]], number: list[int], **_: Any
    ) -> list[float]:
        self.generation_seconds.append(now() - self.step_start)
        responses = []
        for completion, ids, row_number in zip(completions, completion_ids, number, strict=True):
            text = completion if isinstance(completion, str) else completion[0]["content"]
            row = self.rows[row_number]
            responses.append(describe_response(row, len(ids), reward(text, row)))
        self.responses.append(responses)
        return [each["reward"] for each in responses]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.seconds.append(now() - self.step_start)
        timed = self.seconds[1:]
        if timed and self.job.give_up_seconds and min(timed) > self.job.give_up_seconds:
            control.should_training_stop = True


def force_in_generate(model: Any, forced_lengths: ForcedLengths, end_token: int) -> None:
    generate = model.generate

    def generate_to_length(input_ids: torch.Tensor, **options: Any) -> Any:
        if lengths := forced_lengths():
            last_positions = input_ids.shape[1] + torch.tensor(lengths) - 1

            def ending(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
                return end_on_time(logits, last_positions == ids.shape[1], end_token)

            options["logits_processor"] = LogitsProcessorList([ending])
        return generate(input_ids=input_ids, **options)

    model.generate = generate_to_length


def forcing_in_continuous_batching(forced_lengths: ForcedLengths) -> Any:
    """A patch that gives each request its own limit, and no end token."""
    from transformers.generation.continuous_batching import ContinuousBatchingManager

    add_request = ContinuousBatchingManager.add_request

    def add_with_length(manager: Any, request_id: str, **options: Any) -> Any:
        if lengths := forced_lengths():
            # Requests are added in another order, but their ids count the step's responses from 0.
            options |= {"max_new_tokens": lengths[int(request_id.removeprefix("req_"))], "eos_token_id": -1}
        return add_request(manager, request_id=request_id, **options)

    return mock.patch.object(ContinuousBatchingManager, "add_request", add_with_length)


def force_in_vllm(llm: Any, forced_lengths: ForcedLengths) -> None:
    generate = llm.generate

    def with_length(sampling: Any, length: int) -> Any:
        sampling = copy.deepcopy(sampling)
        sampling.max_tokens = length
        sampling.ignore_eos = True
        sampling.stop_token_ids = []  # TRL 1.21 lists the end token here too.
        return sampling

    def generate_to_length(prompts: list[Any], sampling_params: Any, **options: Any) -> Any:
        if lengths := forced_lengths():
            sampling_params = [with_length(sampling_params, length) for length in lengths]
        return generate(prompts, sampling_params=sampling_params, **options)

    llm.generate = generate_to_length


def vllm_in_dtype(dtype: str) -> Any:
    """A patch, because TRL has no setting for vLLM's type, and vLLM would take bf16 beside an fp32 trainer."""
    os.environ.update(VLLM_ENVIRONMENT)
    from trl.generation import vllm_generation

    engine = partial(vllm_generation.LLM, dtype=dtype, kv_cache_memory_bytes=VLLM_CACHE_BYTES)
    return mock.patch.object(vllm_generation, "LLM", engine)


def sync_by_reloading(generation: Any) -> None:
    """Replaces TRL's weight sync, which does not allow for vLLM's packed matrices on a CPU.

    TRL 1.14's raises an error there. TRL 1.21's reloads the weights as this does, which leaves a tied head as it was.
    """
    runner = generation.llm.llm_engine.model_executor.driver_worker.model_runner
    runner.reload_weights(weights_iterator=generation._iter_named_params())
    if generation.model.config.tie_word_embeddings:
        head = runner.get_model().lm_head
        head.quant_method.process_weights_after_loading(head)
    generation.llm.reset_prefix_cache()


def generation_settings(generation: str) -> dict[str, Any]:
    if generation == "continuous":
        return {
            "use_transformers_continuous_batching": True,
            "transformers_continuous_batching_config": CONTINUOUS_BATCHING,
        }
    if generation == "vllm":
        return {
            "use_vllm": True,
            "vllm_mode": "colocate",
            "vllm_max_model_length": 1024,
            "vllm_importance_sampling_correction": False,  # It would cost TRL one more forward pass.
        }
    return {"cache_implementation": generation}


def make_trainer(job: Job, recorder: Recorder) -> Any:
    workload = WORKLOADS[job.workload]
    config = trl.GRPOConfig(
        output_dir=f"{job.folder}/trl",
        model_init_kwargs={"dtype": job.dtype, "attn_implementation": "sdpa"},
        per_device_train_batch_size=job.trl_micro_batch,
        gradient_accumulation_steps=len(workload.lengths) // job.trl_micro_batch,
        num_generations=workload.group_size,
        max_completion_length=max(workload.lengths),
        shuffle_dataset=False,
        learning_rate=workload.learning_rate,
        lr_scheduler_type="constant",
        beta=0.0,
        router_aux_loss_coef=0.0,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        bf16=False,  # The weights have the type already, so autocast would only add casts.
        use_cpu=not torch.cuda.is_available(),
        max_steps=job.steps + 1,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **generation_settings(job.trl_generation),
    )
    lora = None
    if workload.lora_rank:
        from peft import LoraConfig

        lora = LoraConfig(
            r=workload.lora_rank, lora_alpha=LORA_ALPHA, target_modules=LORA_MODULES, task_type="CAUSAL_LM"
        )
    prompts = Dataset.from_list(recorder.rows)
    return trl.GRPOTrainer(
        job.model, recorder.rewards, config, train_dataset=prompts, callbacks=[recorder], peft_config=lora
    )


def time_trl(job: Job) -> dict[str, Any]:
    torch.set_num_threads(job.threads)
    recorder = Recorder(job)
    packages = ["torch", "transformers"]
    with ExitStack() as patches:
        if job.trl_generation == "vllm":
            patches.enter_context(vllm_in_dtype(job.dtype))
            trainer = make_trainer(job, recorder)
            force_in_vllm(trainer.vllm_generation.llm, recorder.forced_lengths)
            trainer.vllm_generation.sync_weights = partial(sync_by_reloading, trainer.vllm_generation)
            packages.append("vllm")
        elif job.trl_generation == "continuous":
            patches.enter_context(forcing_in_continuous_batching(recorder.forced_lengths))
            trainer = make_trainer(job, recorder)
        else:
            trainer = make_trainer(job, recorder)
            end_token = AutoTokenizer.from_pretrained(job.model).eos_token_id
            force_in_generate(trainer.model, recorder.forced_lengths, end_token)
        trainer.train()
    phases = {"rollout": recorder.generation_seconds[1:]}
    return summarize(job, recorder.seconds[1:], phases, recorder.responses[1:]) | {
        "version": trl.__version__,
        "generation": job.trl_generation,
        "micro_batch": job.trl_micro_batch,
        "versions": {name: importlib.import_module(name).__version__ for name in packages},
    }


if __name__ == "__main__":
    job = Job(**json.loads(sys.argv[1]))
    Path(job.folder, "result.json").write_text(json.dumps(time_trl(job)))
