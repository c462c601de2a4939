"""Checks that the servers sampled with the weights that the run says they had, whatever had happened to them."""

import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from megatron_rl.checkpoints.export import write_weights

from .evidence import Evidence, Row


def logprob_gaps(evidence: Evidence) -> dict[int, np.ndarray]:
    """For each checkpoint's step, how far transformers is from the engine on each token that those weights sampled.

    The run's own `mismatch/max` cannot tell a server that missed a sync from a token that is stale by design.
    """
    logging.disable_progress_bar()
    by_version = defaultdict(list)
    for responses in evidence.rollouts.values():
        for response in responses:
            for version in set(response["versions"]) & evidence.checkpoints.keys():
                by_version[version].append(response)
    return {version: _gaps(evidence.checkpoints[version], version, each) for version, each in by_version.items()}


@torch.no_grad()
def _gaps(checkpoint: Path, version: int, responses: list[Row]) -> np.ndarray:
    sequences = [torch.tensor(response["prompt_ids"] + response["response_ids"]) for response in responses]
    ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)  # Padding at the end changes no earlier token.
    with tempfile.TemporaryDirectory() as scratch:
        write_weights(checkpoint, Path(scratch, "model"), torch.float32)
        model = AutoModelForCausalLM.from_pretrained(Path(scratch, "model"), experts_implementation="eager")
        logprobs = model(ids).logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0].numpy()
    gaps = []
    for response, row in zip(responses, logprobs, strict=True):
        expected = row[len(response["prompt_ids"]) - 1 :][: len(response["response_ids"])]
        gaps.append(np.abs(expected - response["logprobs"])[np.array(response["versions"]) == version])
    return np.concatenate(gaps)
