"""Times the embedded engine's generation on a CPU: with its kernels, without them, and with bf16 matrices.

    .venv/bin/python benchmarks/cpu_decoding.py

The workloads are those of versus_trl.py. A last one has a queue, and shows what admitting requests early gains.
"""

import tempfile
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from workloads import RANDOM_MOE, WORKLOADS, Workload

from megatron_rl.runtime.hardware import tune_allocator
from megatron_rl.utils.cores import usable_cores
from moe.opening import open_model
from moe.precision import Precision
from moe.reader import WeightReader
from moe.scratch import write_random_model
from rollout.embedded import Decoder, EmbeddedEngine
from rollout.types import Request, Sampling

DENSE = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUEUE_SLOTS = 16


def loaded_engine(model_path: str, bf16_matrices: bool = False, max_batch: int = 256) -> tuple[EmbeddedEngine, float]:
    """The engine, and the seconds that it takes to copy in new weights."""
    model = open_model(model_path)
    decoder = Decoder(model.architecture, torch.device("cpu"), torch.float32, Precision(), bf16_matrices)
    engine = EmbeddedEngine(decoder, model.table, max_batch)
    reader = WeightReader(model)
    weights = [[(name, reader.whole(name, torch.float32).clone()) for name in model.table]]
    engine.load_weights(weights)
    start = time.perf_counter()
    engine.load_weights(weights)
    return engine, time.perf_counter() - start


def requests_of(workload: Workload, lengths: Sequence[int]) -> list[Request]:
    shape = (len(lengths) // workload.group_size, workload.prompt_tokens)
    prompts = np.random.default_rng(0).integers(1000, 5000, shape, dtype=np.int32)
    return [
        Request(prompts[number // workload.group_size], number, sampling=Sampling(length, temperature=1.0))
        for number, length in enumerate(lengths)
    ]


def seconds_to_generate(engine: EmbeddedEngine, *waves: Sequence[Request]) -> float:
    """Each wave starts when the one before it has ended."""
    start = time.perf_counter()
    for requests in waves:
        engine.generate(requests, Sampling(1, temperature=1.0))
    return time.perf_counter() - start


def compare_kernels(name: str, model_path: str) -> None:
    requests = requests_of(WORKLOADS[name], WORKLOADS[name].lengths)
    for label in ("without the kernels", "with the kernels", "with bf16 matrices"):
        no_kernels = mock.patch("moe.cpu_kernels.build.library", lambda: None)
        with no_kernels if label == "without the kernels" else nullcontext():
            engine, loading = loaded_engine(model_path, bf16_matrices=label == "with bf16 matrices")
            print(f"{name:14} {label:20} {seconds_to_generate(engine, requests):6.2f} s, loading {loading:.2f} s")


def compare_admission() -> None:
    workload = replace(WORKLOADS["long_tail"], prompt_tokens=16)
    requests = requests_of(workload, [-(-length // 3) for length in 3 * WORKLOADS["long_tail"].lengths])
    engine, _ = loaded_engine(DENSE, max_batch=QUEUE_SLOTS)
    waves = [requests[start : start + QUEUE_SLOTS] for start in range(0, len(requests), QUEUE_SLOTS)]
    print(f"{len(requests)} requests on {QUEUE_SLOTS} rows, in waves: {seconds_to_generate(engine, *waves):.2f} s")
    print(f"The same, admitted as rows finish: {seconds_to_generate(engine, requests):.2f} s")


def main() -> None:
    tune_allocator()
    torch.set_num_threads(usable_cores())
    with tempfile.TemporaryDirectory() as scratch:
        write_random_model(moe := Path(scratch, "moe"), torch.float32, **RANDOM_MOE)
        compare_kernels("moe", str(moe))
    compare_kernels("shared_prompt", DENSE)
    compare_kernels("long_tail", DENSE)
    compare_admission()


if __name__ == "__main__":
    main()
