"""Batched sampling with a shared prompt cache. Finished rows leave the batch."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from moe.architecture import Architecture
from moe.errors import EngineError
from moe.weights import Bucket, Checklist, StoredTensor
from rollout.embedded.cache import SharedPromptCache
from rollout.embedded.decoder import Decoder
from rollout.types import NO_WEIGHTS, NOT_FINITE, Completion, Ids, Request, Sampling

_PREFILL_TOKENS = {"cpu": 2048, "cuda": 32768}


class EmbeddedEngine:
    def __init__(
        self,
        model: Architecture,
        table: Mapping[str, StoredTensor],
        device: torch.device,
        dtype: torch.dtype,
        max_batch: int = 256,
    ) -> None:
        self._decoder = Decoder(model, device, dtype)
        self._table, self._max_batch = table, max_batch
        self._loaded = False

    @torch.no_grad()
    def load_weights(self, weights: Iterable[Bucket]) -> None:
        self._loaded = False
        checklist = Checklist(self._table)
        for bucket in weights:
            for name, tensor in bucket:
                for part, values in checklist.tick(name, tensor.shape).split(tensor).items():
                    self._decoder.slots[part].copy_(values)
        checklist.finish()
        self._decoder.weights_changed()
        self._loaded = True

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        if not self._loaded:
            raise EngineError(NO_WEIGHTS)
        return [done for batch in batched(requests, self._max_batch) for done in self._generate(batch, sampling)]

    def _generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        decoder, limit = self._decoder, sampling.max_new_tokens
        prompts, owners = _distinct_prompts(requests)
        cache = SharedPromptCache(decoder.model, [*map(len, prompts)], owners, limit, decoder.device, decoder.dtype)
        logits = self._prefill(prompts, cache)[owners]
        draws = np.stack([np.random.default_rng(request.seed).random(limit) for request in requests])
        ids, logprobs = np.zeros(draws.shape, np.int32), np.zeros(draws.shape, np.float32)
        lengths, stops = np.zeros(len(requests), int), np.array(list(sampling.stop_token_ids), np.int32)
        running = np.arange(len(requests))
        for step in range(limit):
            tokens, token_logprobs = _sample(logits, sampling.temperature, torch.from_numpy(draws[running, step]))
            ids[running, step], logprobs[running, step] = tokens.cpu().numpy(), token_logprobs.cpu().numpy()
            if not np.isfinite(logprobs[running, step]).all():
                raise EngineError(NOT_FINITE)
            lengths[running] += 1
            finished = np.isin(ids[running, step], stops)
            if finished.all() or step == limit - 1:
                break
            if finished.any():
                kept = cache.drop(finished.tolist())
                running, tokens = running[kept], tokens[kept]
            logits = decoder.logits(decoder.hidden_states(tokens, cache.advance(), cache.attend))
        return [
            Completion(ids[row, :length].copy(), logprobs[row, :length].copy(), bool(ids[row, length - 1] not in stops))
            for row, length in enumerate(lengths)
        ]

    def _prefill(self, prompts: Sequence[Ids], cache: SharedPromptCache) -> Tensor:
        """Fill the prompt cache, and return the logits that follow each prompt."""
        decoder = self._decoder
        at_once = max(1, _PREFILL_TOKENS[decoder.device.type] // max(map(len, prompts)))
        last_states = []
        for start in range(0, len(prompts), at_once):
            span = slice(start, start + at_once)
            tokens = torch.from_numpy(np.concatenate(prompts[span])).to(decoder.device)
            hidden = decoder.hidden_states(tokens, *cache.prefill(span))
            last_states.append(hidden[(np.cumsum([len(prompt) for prompt in prompts[span]]) - 1).tolist()])
        return decoder.logits(torch.cat(last_states))


def _distinct_prompts(requests: Sequence[Request]) -> tuple[list[Ids], list[int]]:
    numbers: dict[bytes, int] = {}
    owners = [numbers.setdefault(request.prompt_ids.tobytes(), len(numbers)) for request in requests]
    prompts = {owner: request.prompt_ids for owner, request in zip(owners, requests, strict=True)}
    return list(prompts.values()), owners


def _sample(logits: Tensor, temperature: float, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Invert each row's distribution at its draw: one random number a token, where `multinomial` needs a vocabulary."""
    logprobs = (logits.div_(temperature) if temperature else logits).log_softmax(-1)
    if temperature:
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
        targets = draws.to(logits.device)[:, None] * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, targets, right=True).clamp_(max=logits.shape[-1] - 1)
    else:
        tokens = logprobs.argmax(-1, keepdim=True)
    return tokens[:, 0], logprobs.gather(-1, tokens)[:, 0]
