"""Step time and engine idleness in each rollout mode, on SGLang, with long-tailed response lengths.

    python benchmarks/rollout_modes.py [key=value ...]

The model is a random Qwen3-MoE. One token in 40 stops a response, so lengths are roughly geometric. Every mode trains
on the same number of tokens a step. Engine and trainer get one thread each, as if each had a device of its own.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

VOCABULARY = 2000
STOP_EVERY = 40
WARM_UP_STEPS = 4
SHAPE = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "norm_topk_prob": True}


def even_share(response: str, row: dict[str, Any]) -> float:
    return fmean([int(word) % 2 == 0 for word in response.split()] or [0])


def write_inputs(folder: Path) -> Path:
    torch.manual_seed(0)
    shape = transformers.AutoConfig.for_model("qwen3_moe", vocab_size=VOCABULARY, eos_token_id=0, **SHAPE, **EXPERTS)
    transformers.AutoModelForCausalLM.from_config(shape).save_pretrained(folder / "model")
    words = Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0").save_pretrained(folder / "model")
    prompts = np.random.default_rng(0).integers(1, VOCABULARY, (256, 16))
    rows = [json.dumps({"prompt": " ".join(map(str, prompt))}) for prompt in prompts]
    (folder / "prompts.jsonl").write_text("\n".join(rows))
    rollout = {"engine": "sglang", "placement": "disaggregated", "prompts": 8, "group_size": 4, "max_new_tokens": 512}
    config = {
        "model": {"path": str(folder / "model")},
        "data": {"train": str(folder / "prompts.jsonl"), "chat_template": False},
        "rollout": rollout | {"stop_token_ids": list(range(0, VOCABULARY, STOP_EVERY)), "save": True},
        "reward": {"name": f"{Path(__file__).absolute()}:even_share"},
        "algorithm": {"name": "c3po", "token_budget": 1280},
        "router": {"replay": "rollout"},
        "trainer": {"steps": WARM_UP_STEPS + 20, "threads": 1},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    return folder / "config.yaml"


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def measure(mode: str, config: Path) -> dict[str, Any]:
    run = config.parent / mode
    overrides = [f"rollout.mode={mode}", f"trainer.output_dir={run}", *sys.argv[1:]]
    subprocess.run([sys.executable, "-m", "megatron_rl", "train", config, *overrides], check=True, stdout=sys.stderr)
    # An asynchronous run ends on steps that it has already generated, which would flatter it.
    *steps, last = read_rows(run / "metrics.jsonl")
    steps = steps[WARM_UP_STEPS:-WARM_UP_STEPS]
    seconds = [step["time/step"] for step in steps]
    lengths = [len(row["response_ids"]) for file in (run / "rollouts").iterdir() for row in read_rows(file)]
    by_time = ("time/engine_idle_share", "time/engine_responses")
    return {
        "mode": mode,
        "steps": len(steps),
        **{key: fmean(step[key] for step in steps) for key in ("time/step", "time/train", "rollout/staleness")},
        **{key: fmean([step[key] for step in steps], seconds) for key in by_time},
        **{key: last[key] for key in ("prompts/drawn", "prompts/retired", "prompts/over_budget")},
        "length percentiles 50, 90, 100": np.percentile(lengths, [50, 90, 100]).tolist(),
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        config = write_inputs(Path(scratch))
        for mode in ("sync", "partial", "async"):
            print(json.dumps(measure(mode, config)), flush=True)


if __name__ == "__main__":
    main()
