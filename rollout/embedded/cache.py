"""The key-value cache of one batch. A prompt is stored once, however many rows continue it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.architecture import Architecture
from rollout.embedded.decoder import Attend

_FIRST_CAPACITY = 32


class SharedPromptCache:
    """Rows decode in step, so each has the same number of its own tokens. `owners` gives each row's prompt."""

    def __init__(
        self,
        model: Architecture,
        prompt_lengths: Sequence[int],
        owners: Sequence[int],
        max_new_tokens: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._model = model
        self._max_new_tokens = max_new_tokens
        # Scores must not be rounded to bf16, and only CUDA multiplies bf16 into fp32.
        self._dtype = dtype if device.type == "cuda" else torch.float32
        self._lengths = torch.tensor(prompt_lengths, device=device)
        self._prompt = self._allocate(len(prompt_lengths), max(prompt_lengths))
        self._padding = torch.arange(max(prompt_lengths), device=device) >= self._lengths[:, None]
        self._own = self._allocate(len(owners), min(_FIRST_CAPACITY, max_new_tokens))
        self._decoded = 0
        self._seat(list(owners))

    def prefill(self, prompts: slice) -> tuple[Tensor, Attend]:
        """The positions of these prompts' tokens, laid end to end, and the attention that stores them."""
        prompt_of, positions = (~self._padding[prompts]).nonzero(as_tuple=True)
        grid = (len(self._lengths[prompts]), int(self._lengths[prompts].max()))

        def padded(flat: Tensor) -> Tensor:
            return flat.new_zeros(*grid, *flat.shape[1:]).index_put_((prompt_of, positions), flat).transpose(1, 2)

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            queries = padded(queries)
            keys = padded(keys)
            values = padded(values)
            self._prompt[layer, 0, prompts, :, : grid[1]] = keys
            self._prompt[layer, 1, prompts, :, : grid[1]] = values
            output = F.scaled_dot_product_attention(
                queries, keys, values, is_causal=True, scale=self._model.attention_scale, enable_gqa=True
            )
            return output.transpose(1, 2)[prompt_of, positions]

        return positions, attend

    def advance(self) -> Tensor:
        """Make room for one more token in each row, and return those tokens' positions."""
        if self._decoded == self._own.shape[-2]:
            grown = self._allocate(len(self._owners), min(2 * self._decoded, self._max_new_tokens))
            grown[..., : self._decoded, :] = self._own
            self._own = grown
        self._decoded += 1
        return self._lengths[self._owner_index] + self._decoded - 1

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attention of each row's newest token over its prompt and its own tokens, without copying the prompt."""
        own_keys, own_values = self._own[layer, ..., : self._decoded, :]
        own_keys[:, :, -1] = keys
        own_values[:, :, -1] = values
        prompt_keys, prompt_values = self._prompt[layer]
        grouped = queries.to(self._dtype).unflatten(1, (self._model.kv_heads, -1))
        prompt_scores = self._by_row(_scores(self._by_prompt(grouped), prompt_keys))
        scores = torch.cat([prompt_scores.masked_fill_(self._row_padding, -torch.inf), _scores(grouped, own_keys)], -1)
        weights = scores.mul_(self._model.attention_scale).softmax(-1).to(self._dtype)
        on_prompt, on_own = weights.split([prompt_keys.shape[-2], self._decoded], -1)
        output = self._by_row(self._by_prompt(on_prompt) @ prompt_values).add_(on_own @ own_values)
        return output.flatten(1, 2).to(queries.dtype)

    def drop(self, finished: Sequence[bool]) -> list[int]:
        """Remove finished rows, filling the gaps from the end so that few rows move. Returns the old row numbers."""
        order = list(range(len(finished) - sum(finished)))
        gaps = [row for row in order if finished[row]]
        movers = [row for row in range(len(order), len(finished)) if not finished[row]]
        for gap, mover in zip(gaps, movers, strict=True):
            order[gap] = mover
        if gaps:
            self._own[:, :, gaps, :, : self._decoded] = self._own[:, :, movers, :, : self._decoded]
        self._own = self._own[:, :, : len(order)]
        self._seat([self._owners[row] for row in order])
        return order

    def _seat(self, owners: list[int]) -> None:
        """Give each row a seat at its prompt, so that one batched product serves all of a prompt's rows."""
        taken = [0] * len(self._lengths)
        seats = []
        for owner in owners:
            seats.append(taken[owner])
            taken[owner] += 1
        self._owners = owners
        self._seats_per_prompt = max(taken)
        self._owner_index, self._seat_index = torch.tensor([owners, seats], device=self._lengths.device)
        self._row_padding = self._padding[self._owner_index, None, None]

    def _by_prompt(self, rows: Tensor) -> Tensor:
        """`[rows, kv_heads, heads per kv head, n]` to `[prompts, kv_heads, seats * heads per kv head, n]`."""
        grid = rows.new_zeros(len(self._lengths), rows.shape[1], self._seats_per_prompt, *rows.shape[2:])
        grid[self._owner_index, :, self._seat_index] = rows
        return grid.flatten(2, 3)

    def _by_row(self, grid: Tensor) -> Tensor:
        return grid.unflatten(2, (self._seats_per_prompt, -1))[self._owner_index, :, self._seat_index]

    def _allocate(self, rows: int, tokens: int) -> Tensor:
        shape = (self._model.layers, 2, rows, self._model.kv_heads, tokens, self._model.head_dim)
        return torch.zeros(shape, device=self._lengths.device, dtype=self._dtype)


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    if queries.dtype == torch.float32:
        return queries @ keys.mT
    flat = torch.bmm(queries.flatten(0, 1), keys.flatten(0, 1).mT, out_dtype=torch.float32)
    return flat.unflatten(0, queries.shape[:2])
