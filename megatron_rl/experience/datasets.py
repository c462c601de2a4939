"""Opens a config's training or held-out rows, with the checks that its algorithm and rewards call for."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from megatron_rl.config import Config
from megatron_rl.config.data import DataSource
from megatron_rl.data.dataset import Dataset, LengthCheck
from megatron_rl.data.demonstrations import read_demonstrations
from megatron_rl.rewards.rubric import Rubric

if TYPE_CHECKING:
    from megatron_rl.data.tokenizer import Tokenizer
    from moe.architecture import Architecture


def open_dataset(
    config: Config,
    sources: Sequence[DataSource],
    held_out: bool,
    model: "tuple[Tokenizer, Architecture] | None",
    max_rows: int | None,
) -> Dataset:
    """Without a model, lengths are not checked."""
    has_replies = config.is_supervised and not held_out
    length_check: LengthCheck | None = None
    if model:
        from megatron_rl.data.prompts import ChatLengthCheck, PromptLengthCheck

        if has_replies:
            length_check = ChatLengthCheck(*model, config.sft.max_tokens)
        else:
            new_tokens = (held_out and config.evaluation.max_new_tokens) or config.rollout.max_new_tokens
            length_check = PromptLengthCheck(*model, new_tokens, config.data.max_prompt_tokens)
    if has_replies:
        return Dataset(sources, config.data, lambda _: (), length_check, read=read_demonstrations)
    return Dataset(sources, config.data, Rubric(config, evaluating=held_out).check_row, length_check, max_rows)
