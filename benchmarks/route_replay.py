"""How far engine and trainer disagree on a real MoE in bf16, with and without route replay.

    python benchmarks/route_replay.py PROMPTS.jsonl [key=value ...]

One rollout is sampled and saved. The same tokens then go through the trainer twice, at rate 0.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

SETTINGS = [
    "model.path=ibm-granite/granite-3.1-1b-a400m-instruct",
    "model.dtype=bfloat16",
    'model.freeze=["*layers*", "*embed*"]',
    "data.system_prompt=Be helpful.",
    "rollout={prompts: 8, group_size: 2, max_new_tokens: 64, save: true}",
    "optimizer.lr=0",
    "trainer.steps=1",
]
SHOWN = ("train/tokens", "router/agreement", "router/agreement_min", "mismatch/kl", "mismatch/max", "mismatch/ess")


def measure(name: str, folder: Path, arguments: list[str]) -> None:
    command = [sys.executable, "-m", "megatron_rl", "train", *arguments, f"trainer.output_dir={folder}"]
    subprocess.run(command, check=True, stdout=sys.stderr)
    metrics = json.loads((folder / "metrics.jsonl").read_text())
    print(json.dumps({"replay": name} | {key: metrics[key] for key in SHOWN}), flush=True)


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    common = [*SETTINGS, f"data.train={sys.argv[1]}"]
    own = sys.argv[2:]
    with tempfile.TemporaryDirectory() as scratch:
        replayed = Path(scratch, "replayed")
        free = Path(scratch, "free")
        measure("rollout", replayed, ["gsm8k", *common, *own, "router.replay=rollout"])
        again = ["rollout.engine=replay", f"rollout.replay_path={replayed / 'rollouts'}", "router.replay=none"]
        measure("none", free, [str(replayed / "config.yaml"), *again])


if __name__ == "__main__":
    main()
