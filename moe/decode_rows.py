"""Which prompt each row of a decode batch continues. All layers' caches share this, and store each prompt once."""

from collections.abc import Sequence

import torch
from torch import Tensor


class DecodeRows:
    """Rows decode in step, so each has the same number of its own tokens."""

    def __init__(
        self, prompt_lengths: Sequence[int], prompt_of_row: list[int], max_new_tokens: int, device: torch.device
    ) -> None:
        self.max_new_tokens = max_new_tokens
        self.decoded = 0
        self.prompt_lengths = prompt_lengths
        self.lengths = torch.tensor(prompt_lengths, device=device)
        self.padding = torch.arange(max(prompt_lengths), device=device) >= self.lengths[:, None]
        """`[prompts, longest prompt]`: true beyond each prompt's end."""
        self.assign(prompt_of_row)

    def assign(self, prompt_of_row: list[int]) -> None:
        """Give each row a slot at its prompt, so that one batched product serves all of a prompt's rows."""
        taken = [0] * len(self.lengths)
        slots = []
        for prompt in prompt_of_row:
            slots.append(taken[prompt])
            taken[prompt] += 1
        self.prompt_of_row = prompt_of_row
        self._slots_per_prompt = max(taken)
        indices = torch.tensor([prompt_of_row, slots], device=self.padding.device)  # One copy to the device.
        self.prompt_index = indices[0]
        self._slot_index = indices[1]
        self._row_padding = self.padding[self.prompt_index, None, None]

    def begin_prefill(self, prompts: slice) -> Tensor:
        """Make these the prompts that the caches store next. Returns their tokens' positions, laid end to end."""
        self.prefilling = prompts
        is_token = ~self.padding[prompts, : max(self.prompt_lengths[prompts])]
        self._prefill_shape = is_token.shape
        self.prefill_index = is_token.nonzero(as_tuple=True)
        """Each token's place in a padded batch of that shape."""
        return self.prefill_index[1]

    def padded(self, tokens: Tensor) -> Tensor:
        """The rows of the prompts that are being prefilled, as a batch that is padded with zeros."""
        return tokens.new_zeros(*self._prefill_shape, *tokens.shape[1:]).index_put_(self.prefill_index, tokens)

    def unseen_in_prompt(self, window: int | None) -> Tensor:
        """`[rows, 1, 1, longest prompt]`: true for padding, and for tokens before the newest token's window."""
        if window is None:
            return self._row_padding
        first_seen = self.lengths[self.prompt_index, None, None, None] + self.decoded - window
        return self._row_padding | (torch.arange(self.padding.shape[1], device=self.padding.device) < first_seen)

    def advance(self) -> Tensor:
        """Count one more token in each row, and return those tokens' positions."""
        self.decoded += 1
        return self.lengths[self.prompt_index] + self.decoded - 1

    def by_prompt(self, rows: Tensor) -> Tensor:
        """Rearrange `[rows, kv_heads, heads per kv head, n]` as `[prompts, kv_heads, slots * heads per kv head, n]`."""
        grid = rows.new_zeros(len(self.lengths), rows.shape[1], self._slots_per_prompt, *rows.shape[2:])
        grid[self.prompt_index, :, self._slot_index] = rows
        return grid.flatten(2, 3)

    def by_row(self, grid: Tensor) -> Tensor:
        """The inverse of `by_prompt`."""
        return grid.unflatten(2, (self._slots_per_prompt, -1))[self.prompt_index, :, self._slot_index]
