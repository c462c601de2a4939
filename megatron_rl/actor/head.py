"""Log-probs and entropy from hidden states, a chunk of rows at a time, so that full logits never exist."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel.mappings import gather_from_sequence_parallel_region
from torch import Tensor

from megatron_rl.actor import triton_kernels
from megatron_rl.actor.micro_batch import MicroBatch
from megatron_rl.actor.teacher_kl import TeacherKL
from megatron_rl.actor.truncation import Truncation
from moe.architecture import NORM_HEAD_EPS, Architecture
from moe.precision import Precision


@dataclass(frozen=True)
class Head:
    """Megatron's `output_processor`. Returns `[3, targets]`: each target's log-prob, and the entropy and KL there.

    Where a target has a sampling mask, the log-prob and the entropy are those of the distribution over its set. The KL
    is that to the pack's teacher, over the whole vocabulary. It is 0 without one, and in a pass that needs no gradient.
    """

    model: Architecture
    temperature: float
    chunk_tokens: int
    precision: Precision

    def __call__(
        self, *, hidden_states: Tensor, output_layer: Any, output_weight: Tensor | None, context: MicroBatch, **_: Any
    ) -> Tensor:
        group = parallel_state.get_tensor_model_parallel_group()
        hidden = at_targets(hidden_states, context)
        weight = output_layer.weight if output_weight is None else output_weight
        first_token = group.rank() * len(weight)
        real_rows = self.model.vocab_size - first_token
        if real_rows < len(weight):  # The rest is padding.
            weight = weight[:real_rows]
        if self.model.norm_head:  # As in Ling's training code, the norm is a constant to the gradient.
            squares = torch.linalg.vector_norm(weight.detach(), dim=0, dtype=torch.float32).square()
            hidden = hidden / (_all_reduced(squares, group).sqrt() + NORM_HEAD_EPS)
        tokens = context.target("token").long() - first_token
        teacher_kl = context.state.teacher_kl
        kl = teacher_kl(context) if teacher_kl and torch.is_grad_enabled() else None
        mask = context.sampling_mask()
        truncation = Truncation(mask, first_token) if mask else None
        is_fused = triton_kernels.runs_on(hidden) and not kl and not (truncation and self.cap)
        if is_fused:
            return torch.stack(_FusedHead.apply(hidden.to(weight.dtype), weight, tokens, self, group, truncation))
        return torch.stack(_ChunkedHead.apply(hidden.to(weight.dtype), weight, tokens, self, group, kl, truncation))

    @property
    def scale(self) -> float:
        return self.model.logit_scale / self.temperature

    @property
    def cap(self) -> float | None:
        """The soft cap on logits that have been divided by the temperature."""
        return self.model.logit_soft_cap and self.model.logit_soft_cap / self.temperature

    def logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        logits = self.precision.head_logits(hidden, weight)
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


def at_targets(hidden_states: Tensor, batch: MicroBatch) -> Tensor:
    """In fp32, the hidden states that predict the batch's targets. Each tensor rank brings a slice of the rows."""
    group = parallel_state.get_tensor_model_parallel_group()
    if group.size() > 1:  # Its backward also sums the ranks' partial gradients.
        hidden_states = gather_from_sequence_parallel_region(hidden_states, group=group)
    return hidden_states[:, 0].float().index_select(0, batch.target("row"))


def _all_reduced(tensor: Tensor, group: dist.ProcessGroup, op: Any = dist.ReduceOp.SUM) -> Tensor:
    if group.size() > 1:
        dist.all_reduce(tensor, op, group)
    return tensor


def _over_ranks(sums: Tensor, is_local: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's log-prob, its entropy, and the log of its softmax's denominator.

    `sums` has each row's peak logit on this rank, and from that peak the target's logit, the sum of exp(logit), and the
    sum of logit * exp(logit).
    """
    peak, picked, total, moment = sums
    top = _all_reduced(peak.clone(), group, dist.ReduceOp.MAX)
    gap = peak - top
    from_top = torch.stack([(picked + gap) * is_local, total * gap.exp(), (moment + gap * total) * gap.exp()])
    picked, total, moment = _all_reduced(from_top, group)
    return picked - total.log(), total.log() - moment / total, top + total.log()


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to an fp32 sum. On a GPU the product's own kernel does that, whatever the factors' type."""
    if left.dtype == torch.float32:
        total.addmm_(left, right)
    elif left.is_cuda:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        total += left @ right


class _FusedHead(torch.autograd.Function):
    """`_ChunkedHead` by Triton's kernels. The logits never exist in fp32, and their gradient takes their place."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        tokens: Tensor,
        head: Head,
        group: dist.ProcessGroup,
        truncation: Truncation | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        from megatron_rl.actor.triton_kernels.softmax import row_sums

        is_local = (tokens >= 0) & (tokens < len(weight))
        columns = tokens.clamp(0, len(weight) - 1)
        sums = hidden.new_empty(4, len(hidden), dtype=torch.float32)
        products = None
        for start in range(0, len(hidden), head.chunk_tokens):
            rows = slice(start, start + head.chunk_tokens)
            del products  # Or two chunks would be in memory.
            products = _FusedHead._products(hidden, weight, rows, head, truncation)
            sums[:, rows] = row_sums(products, columns[rows], head.scale, head.cap)
        logprobs, entropy, log_total = _over_ranks(sums, is_local, group)
        ctx.save_for_backward(hidden, weight, columns, is_local, log_total, entropy)
        ctx.kept = products if any(ctx.needs_input_grad) else None
        ctx.head = head
        ctx.truncation = truncation
        return logprobs, entropy, torch.zeros_like(entropy)

    @staticmethod
    def backward(ctx: Any, d_logprob: Tensor, d_entropy: Tensor, d_kl: Tensor) -> tuple[Tensor | None, ...]:
        from megatron_rl.actor.triton_kernels.softmax import product_gradient

        hidden, weight, columns, is_local, log_total, entropy = ctx.saved_tensors
        head: Head = ctx.head
        by_row = torch.stack([log_total, entropy, d_logprob, d_entropy, d_logprob * is_local], 1)
        d_hidden = torch.empty_like(hidden)
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for start in reversed(range(0, len(hidden), head.chunk_tokens)):
            rows = slice(start, start + head.chunk_tokens)
            products = (
                _FusedHead._products(hidden, weight, rows, head, ctx.truncation) if ctx.kept is None else ctx.kept
            )
            ctx.kept = None
            d_products = product_gradient(products, columns[rows], by_row[rows], head.scale, head.cap, weight.dtype)
            torch.mm(d_products, weight, out=d_hidden[rows])
            if d_weight is not None:
                _add_product(d_weight, d_products.T, hidden[rows])
            del products, d_products
        ctx.truncation = None
        return d_hidden, None if d_weight is None else d_weight.to(weight.dtype), None, None, None, None

    @staticmethod
    def _products(hidden: Tensor, weight: Tensor, rows: slice, head: Head, truncation: Truncation | None) -> Tensor:
        products = head.precision.head_products(hidden[rows], weight)
        if truncation:
            truncation.apply(rows, products)
        return products


class _ChunkedHead(torch.autograd.Function):
    """`weight` is this rank's slice of the vocabulary, and `tokens` count from its first row."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        tokens: Tensor,
        head: Head,
        group: dist.ProcessGroup,
        kl: TeacherKL | None,
        truncation: Truncation | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        is_local = (tokens >= 0) & (tokens < len(weight))
        columns = tokens.clamp(0, len(weight) - 1)[:, None]
        sums = hidden.new_zeros(4, len(hidden), dtype=torch.float32)
        peak, picked, total, moment = sums
        # The last chunk's logits are kept, which spares the backward pass their product. A KL needs them untruncated.
        keeps_logits = any(ctx.needs_input_grad) and not (kl and truncation)
        for start in range(0, len(hidden), head.chunk_tokens):
            rows = slice(start, start + head.chunk_tokens)
            logits = head.logits(hidden[rows], weight)
            if kl:
                kl.add(rows, logits)
            if truncation:
                truncation.apply(rows, logits)
            peak[rows] = logits.amax(-1)
            logits -= peak[rows, None]
            picked[rows] = logits.gather(1, columns[rows])[:, 0]
            exps = logits.exp()
            total[rows] = exps.sum(-1)
            moment[rows] = exps.mul_(logits).sum(-1)
            ctx.kept = logits if keeps_logits and start + head.chunk_tokens >= len(hidden) else None
            del logits, exps
        logprobs, entropy, log_total = _over_ranks(sums, is_local, group)
        ctx.save_for_backward(hidden, weight, columns, is_local, peak, log_total, entropy)
        ctx.head = head
        ctx.kl = kl
        ctx.truncation = truncation
        return logprobs, entropy, kl.finish(group) if kl else torch.zeros_like(entropy)

    @staticmethod
    def backward(ctx: Any, d_logprob: Tensor, d_entropy: Tensor, d_kl: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, columns, is_local, peak, log_total, entropy = ctx.saved_tensors
        head: Head = ctx.head
        d_logprob = d_logprob * head.scale
        d_entropy = d_entropy * head.scale
        has_entropy_gradient = d_entropy.is_cuda or bool(d_entropy.any())  # To look, the host would wait.
        d_hidden = torch.empty_like(hidden)
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for start in reversed(range(0, len(hidden), head.chunk_tokens)):
            rows = slice(start, start + head.chunk_tokens)
            if ctx.kept is None:
                logprobs = head.logits(hidden[rows], weight).sub_(log_total[rows, None])
            else:
                logprobs = ctx.kept.sub_((log_total - peak)[rows, None])
                ctx.kept = None
            # The slope of cap * tanh(x / cap) is 1 - (logit / cap) ** 2.
            slope = (logprobs + log_total[rows, None]).div_(head.cap).square_().neg_().add_(1) if head.cap else None
            from_kl = ctx.kl.gradient(rows, logprobs + log_total[rows, None]) if ctx.kl else None
            if ctx.truncation:
                ctx.truncation.apply(rows, logprobs)
            # d logprob / d logits = onehot - p, and d entropy / d logits = -p * (log p + entropy).
            factor = -d_logprob[rows, None]
            if has_entropy_gradient:
                factor = (logprobs + entropy[rows, None]).mul_(-d_entropy[rows, None]).add_(factor)
            d_logits = logprobs.exp_().mul_(factor).scatter_add_(1, columns[rows], (d_logprob * is_local)[rows, None])
            if from_kl is not None:
                d_logits[:, : from_kl.shape[1]].addcmul_(from_kl, d_kl[rows, None], value=head.scale)
            d_logits = (d_logits if slope is None else d_logits.mul_(slope)).to(weight.dtype)
            torch.mm(d_logits, weight, out=d_hidden[rows])
            if d_weight is not None:
                _add_product(d_weight, d_logits.T, hidden[rows])
            del logprobs, factor, slope, from_kl, d_logits
        ctx.kl = None
        ctx.truncation = None
        return d_hidden, None if d_weight is None else d_weight.to(weight.dtype), None, None, None, None, None
