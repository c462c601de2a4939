"""Count the embedded engine's launches and blocking copies for a decoded token, without a GPU.

    python benchmarks/rehearse_decoding.py
    python benchmarks/rehearse_decoding.py Qwen/Qwen3-30B-A3B --gpu A100

These are counts on fake tensors, and no measure of speed. See docs/embedded-engine.md.
"""

import argparse

from rehearsal.driver import load_driver

from megatron_rl.runtime.devices import DEVICES, USUAL_GPU, known_device
from megatron_rl.utils.errors import reporting_errors

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "models", nargs="*", default=MODELS, help="folders or hub names; default: a dense one and an MoE"
    )
    parser.add_argument("--gpu", default=USUAL_GPU, help=f"one of {', '.join(each.name for each in DEVICES)}")
    return parser.parse_args()


def describe(counts: dict[str, float]) -> str:
    return ", ".join(f"{count:,.3f} {name.replace('_', ' ')}" for name, count in counts.items())


def main() -> None:
    args = parse_arguments()
    device = known_device(args.gpu)
    load_driver()
    from rehearsal.decoding import Load, rehearse_decoding

    from megatron_rl.tools.plan.shapes import Shapes

    loads = {"rollout.cuda_graphs=false": Load(cuda_graphs=False), "default": Load()}
    for source in args.models:
        model = Shapes().open(source)
        print(f"{source} on {device.name}: counts for a decoded token")
        for name, load in loads.items():
            counts = rehearse_decoding(model, device, load)
            print(f"  {name}, in {counts['decoding']}: {describe(counts['a_token'])}")
            print(f"    with the prefill: {describe(counts['a_token_with_prefill'])}", flush=True)
        if counts["decoding"] == "graphs":
            counts = rehearse_decoding(model, device, Load(top_p=0.95))
            print(f"  rollout.top_p=0.95, in graphs: {describe(counts['a_token'])}", flush=True)


if __name__ == "__main__":
    with reporting_errors():
        main()
