"""The cache for softmax attention in decode steps of a fixed shape."""

import torch
from torch import Tensor

from moe.dot_product import DotProduct, softmax_with_sinks
from moe.errors import EngineError
from moe.key_value_cache import causal_attention
from moe.pages import PAGE_TOKENS, Joining, PageTable, places_of


class KernelError(EngineError):
    """Triton cannot build or launch the attention kernel on this machine."""


class PagedCache:
    """One layer's keys and values, in pages that any row may own.

    Its inputs are queries, keys and values. With `keys_are_values`, they are only queries and keys.
    """

    def __init__(
        self,
        dot_product: DotProduct,
        device: torch.device,
        dtype: torch.dtype,
        *,
        heads: int,
        head_dim: int,
        keys_are_values: bool = False,
    ) -> None:
        self._dot_product = dot_product
        self._tokens = torch.zeros(0, 1 if keys_are_values else 2, heads, head_dim, device=device, dtype=dtype)

    def grow(self, rows: int, pages: int) -> None:
        self._tokens = grown(self._tokens, pages * PAGE_TOKENS)

    def prefill(self, joining: Joining, *inputs: Tensor, **weights: Tensor) -> Tensor:
        prompts = joining.prompts
        places = joining.places[prompts.prefilling][prompts.prefill_index]
        self._tokens.index_copy_(0, places, torch.stack(inputs[1:], 1))
        queries, *stored = (prompts.padded(flat).transpose(1, 2) for flat in inputs)
        output = causal_attention(self._dot_product, queries, stored[0], stored[-1], weights.get("sinks"))
        return output.transpose(1, 2)[prompts.prefill_index]

    def decode(self, table: PageTable, *inputs: Tensor, **weights: Tensor) -> Tensor:
        queries, *stored = inputs
        self._tokens.index_copy_(0, table.newest_places, torch.stack(stored, 1))
        attention = _with_kernel if queries.is_cuda else _gathered
        return attention(queries, self._tokens, table, self._dot_product, weights.get("sinks"))

    def copy_rows(self, sources: Tensor, targets: Tensor) -> None:
        """A row has only its entries in the page table."""

    def clear_row(self, row: int) -> None:
        """A row never reads beyond its length."""


def grown(tensor: Tensor, length: int) -> Tensor:
    """The tensor, with zeros after it up to this length."""
    if length <= len(tensor):
        return tensor
    longer = tensor.new_zeros(length, *tensor.shape[1:])
    longer[: len(tensor)] = tensor
    return longer


def _with_kernel(
    queries: Tensor, cache: Tensor, table: PageTable, dot_product: DotProduct, sinks: Tensor | None
) -> Tensor:
    try:
        from moe.paged_kernel import paged_attention  # Only torch's builds for GPUs bring Triton.

        return paged_attention(queries, cache, table, dot_product, sinks)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A missing compiler, missing headers and too small a GPU each raise another kind.
        raise KernelError(f"Triton cannot run the attention kernel ({type(error).__name__}: {error})") from error


def _gathered(
    queries: Tensor, cache: Tensor, table: PageTable, dot_product: DotProduct, sinks: Tensor | None
) -> Tensor:
    """The kernel's result in plain torch. It copies as many keys for each row as the page table has room for."""
    positions = torch.arange(table.pages.shape[1] * PAGE_TOKENS, device=queries.device)
    visible = dot_product.sees(table.lengths[:, None] - 1 - positions)
    # An unseen position repeats the newest token, since another page may hold anything, even NaN.
    positions = torch.where(visible, positions, table.lengths[:, None] - 1)
    stored = cache[places_of(positions, table.pages, table.prompt_lengths)].permute(2, 0, 3, 1, 4).float()
    kv_heads = cache.shape[2]
    scores = dot_product.scores(queries.float().unflatten(1, (kv_heads, -1)) @ stored[0].mT)
    scores = scores.masked_fill(~visible[:, None, None], -torch.inf)
    weights = softmax_with_sinks(scores, None if sinks is None else sinks.view(kv_heads, -1, 1))
    return (weights @ stored[-1]).flatten(1, 2).to(queries.dtype)
