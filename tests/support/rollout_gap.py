"""How far the log-probs in saved rollouts are from those that transformers gives a model."""

from tests.support.harness import read_rows
from tests.support.references import load_reference, response_logprobs


def largest_gap(folder, rollouts):
    reference = load_reference(folder)
    return max(
        abs(row["logprobs"] - response_logprobs(reference, row["prompt_ids"], row["response_ids"])).max()
        for row in read_rows(rollouts)
    )
