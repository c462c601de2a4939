"""The embedded engine's cache for softmax attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe import cpu_kernels
from moe.decode_rows import DecodeRows
from moe.dot_product import DotProduct, softmax_with_sinks

_FIRST_CAPACITY = 32
_PREFILL_QUERIES = 512


class KeyValueCache:
    """One layer's keys and values. A prompt's are stored once, however many rows continue it.

    Its inputs are queries, keys and values. With `keys_are_values`, they are only queries and keys.
    """

    def __init__(
        self,
        dot_product: DotProduct,
        rows: DecodeRows,
        dtype: torch.dtype,
        *,
        heads: int,
        head_dim: int,
        keys_are_values: bool = False,
    ) -> None:
        self._dot_product = dot_product
        self._rows = rows
        self._heads = heads
        # Scores must not be rounded to bf16, and only CUDA multiplies bf16 into fp32.
        self._dtype = dtype if rows.padding.is_cuda else torch.float32

        def allocate(sequences: int, tokens: int) -> Tensor:
            shape = (1 if keys_are_values else 2, sequences, heads, tokens, head_dim)
            return rows.padding.new_zeros(shape, dtype=self._dtype)

        self._prompt = allocate(*rows.padding.shape)
        self._own = allocate(len(rows.prompt_of_row), min(_FIRST_CAPACITY, rows.max_new_tokens))

    def prefill(self, *inputs: Tensor, **weights: Tensor) -> Tensor:
        rows = self._rows
        queries, *stored = (rows.padded(flat).transpose(1, 2) for flat in inputs)
        self._prompt[:, rows.prefilling, :, : queries.shape[2]] = torch.stack(stored)
        output = causal_attention(self._dot_product, queries, stored[0], stored[-1], weights.get("sinks"))
        return output.transpose(1, 2)[rows.prefill_index]

    def decode(self, *inputs: Tensor, **weights: Tensor) -> Tensor:
        """Attention of each row's newest token over its prompt and its own tokens, without copying the prompt."""
        queries, *stored = inputs
        rows = self._rows
        capacity = self._own.shape[-2]
        if rows.decoded > capacity:
            self._own = F.pad(self._own, (0, 0, 0, min(capacity, rows.max_new_tokens - capacity)))
        for target, newest in zip(self._own.select(-2, rows.decoded - 1), stored, strict=True):
            target.copy_(newest)
        sinks = weights.get("sinks")
        is_plain = sinks is None and self._dot_product.soft_cap is None
        if is_plain and cpu_kernels.can_run(queries.device, queries.shape[-1]):
            output = cpu_kernels.decode_attention(queries, self._prompt, self._own, rows, self._dot_product)
            return output.to(queries.dtype)
        return self._attend(queries, sinks)

    def _attend(self, queries: Tensor, sinks: Tensor | None) -> Tensor:
        rows = self._rows
        window = self._dot_product.window
        own = self._own[..., max(0, rows.decoded - window) if window else 0 : rows.decoded, :]
        grouped = queries.to(self._dtype).unflatten(1, (self._heads, -1))
        products = [rows.by_row(_products(rows.by_prompt(grouped), self._prompt[0])), _products(grouped, own[0])]
        lengths = [each.shape[-1] for each in products]
        scores = self._dot_product.scores(torch.cat(products, -1))
        scores[..., : lengths[0]].masked_fill_(rows.unseen_in_prompt(window), -torch.inf)
        sinks = None if sinks is None else sinks.view(self._heads, -1, 1)
        on_prompt, on_own = softmax_with_sinks(scores, sinks).to(self._dtype).split(lengths, -1)
        output = rows.by_row(rows.by_prompt(on_prompt) @ self._prompt[-1]).add_(on_own @ own[-1])
        return output.flatten(1, 2).to(queries.dtype)

    def move_rows(self, sources: Tensor, targets: Tensor) -> None:
        filled = self._own[..., : self._rows.decoded, :]
        filled[:, targets] = filled[:, sources]
        self._own = self._own[:, : len(self._rows.prompt_of_row)]


def causal_attention(
    dot_product: DotProduct, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None
) -> Tensor:
    """Attention within prompts, over `[prompts, heads, tokens, head_dim]`."""
    length = queries.shape[2]
    window = dot_product.window or length
    if window >= length and dot_product.soft_cap is None and sinks is None:
        return F.scaled_dot_product_attention(
            queries, keys, values, is_causal=True, scale=dot_product.scale, enable_gqa=True
        )
    positions = torch.arange(length, device=queries.device)
    outputs = []
    for start in range(0, length, _PREFILL_QUERIES):
        own = slice(start, start + _PREFILL_QUERIES)
        seen = slice(max(0, start - window + 1), own.stop)
        visible = dot_product.sees(positions[own, None] - positions[seen])
        outputs.append(dot_product(queries[:, :, own], keys[:, :, seen], values[:, :, seen], visible, sinks))
    return torch.cat(outputs, 2)


def _products(queries: Tensor, keys: Tensor) -> Tensor:
    """The products of queries and keys, in fp32."""
    if queries.dtype == torch.float32:
        return queries @ keys.mT
    flat = torch.bmm(queries.flatten(0, 1), keys.flatten(0, 1).mT, out_dtype=torch.float32)
    return flat.unflatten(0, queries.shape[:2])
