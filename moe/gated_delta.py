"""Gated delta net, a linear attention: its weights, its costs, and its pass and state in the embedded engine."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from moe import delta_rule
from moe.architecture import Norm
from moe.attention import Rotations, TrainingKernel
from moe.decode_rows import DecodeRows
from moe.delta_rule import CHUNK, ChunkedRule, RuleInputs
from moe.errors import ModelError
from moe.paged_cache import grown
from moe.pages import Joining, PageTable
from moe.products import linear
from moe.weights import Parameter, Tensors

_FP32 = 4
_WIDEST_FLA_KEY = 256


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet:
    """The `Attention` of three in four layers of Qwen3-Next. It keeps a state of fixed size, and no keys or values.

    A short causal convolution mixes the projected queries, keys and values, and `delta_rule.py` says what follows.
    """

    fused_norms: ClassVar[dict[str, str]] = {}

    heads: int
    """The query and key heads. Each serves several value heads."""
    value_heads: int
    key_dim: int
    value_dim: int
    convolution_width: int
    norm: Norm
    """The norm of each head's output."""

    def __post_init__(self) -> None:
        if self.value_heads % self.heads:
            raise ModelError(f"{self.value_heads} linear value heads do not divide into {self.heads} linear key heads")

    @property
    def window(self) -> None:
        return None

    @property
    def suits_transformer_engine(self) -> bool:
        return False

    @property
    def suits_fla(self) -> bool:
        """Whether flash-linear-attention's kernels take heads of these sizes."""
        return self.key_dim <= _WIDEST_FLA_KEY and self.key_dim % 16 == self.value_dim % 16 == 0

    @property
    def convolved(self) -> dict[str, int]:
        """The widths of the queries, keys and values."""
        keys = self.heads * self.key_dim
        return {"q": keys, "k": keys, "v": self.value_heads * self.value_dim}

    @property
    def projected(self) -> dict[str, int]:
        """The widths of all that the input projection makes."""
        return self.convolved | {"gate": self.convolved["v"], "beta": self.value_heads, "decay": self.value_heads}

    def parameters(self, hidden: int) -> Iterator[Parameter]:
        yield Parameter("in_proj", {f"delta_{name}": (rows, hidden) for name, rows in self.projected.items()}, "rows")
        filters = {f"conv_{name}": (rows, self.convolution_width) for name, rows in self.convolved.items()}
        yield Parameter("convolution", filters, "rows", packable=False)
        yield Parameter("log_decay_rate", {"log_decay_rate": (self.value_heads,)}, "rows")
        yield Parameter("decay_bias", {"decay_bias": (self.value_heads,)}, "rows")
        yield Parameter("out_norm", {"delta_norm": (self.value_dim,)})
        yield Parameter("out_proj", {"delta_out": (hidden, self.convolved["v"])}, "columns")

    def split_by_trainer(self, tp: int) -> dict[str, int]:
        return {}

    def split_by_context(self, tp: int) -> dict[str, int]:
        return {"linear key heads on a tensor-parallel rank": max(1, self.heads // tp)}

    def split_by_engine(self, tp: int) -> dict[str, int]:
        return {}

    def token_flops(self) -> int:
        return 6 * self.value_heads * self.key_dim * self.value_dim  # It recalls, corrects and reads the state.

    def pair_flops(self) -> int:
        return 0

    def saved_bytes(self, kernel: TrainingKernel, itemsize: int, key_rows: float) -> float:
        values = self.convolved["v"]
        # The convolution's input and output, the rule's output before and after its norm and its gate, and the gate.
        around_rule = itemsize * (2 * sum(self.convolved.values()) + 3 * values) + 2 * _FP32 * values
        if itemsize == _FP32:  # The gate is then not copied, and keeps the whole projection alive.
            around_rule += _FP32 * (sum(self.projected.values()) - values)
        if kernel == "fla":  # Its inputs, each chunk's solved system, and a few numbers for each head.
            return around_rule + self.value_heads * (itemsize * (2 * self.key_dim + self.value_dim + CHUNK) + 6 * _FP32)
        states = 2 * self.key_dim * self.value_dim / CHUNK
        return around_rule + _FP32 * self.value_heads * (9 * self.key_dim + 7 * self.value_dim + 6 * CHUNK + states)

    def scratch_bytes(self, kernel: TrainingKernel, itemsize: int, key_rows: float) -> float:
        # The forward pass holds several copies of the rule's inputs, as it gathers and normalises them.
        copies = 4 * itemsize if kernel == "fla" else 3 * _FP32
        return copies * self.value_heads * (self.key_dim + self.value_dim)

    def cached_values(self, tp: int) -> int:
        return 0

    def state_values(self, tp: int) -> int:
        recent = (self.convolution_width - 1) * sum(self.convolved.values())
        return (self.value_heads * self.key_dim * self.value_dim + recent) // tp

    def split(self, projection: Tensor) -> tuple[Tensor, ...]:
        """The convolution's input, the output gate, and the logits of beta and of the decay."""
        widths = self.projected
        return projection.split([sum(self.convolved.values()), widths["gate"], widths["beta"], widths["decay"]], -1)

    def log_decay(self, logits: Tensor, log_rate: Tensor, bias: Tensor) -> Tensor:
        return -log_rate.float().exp() * F.softplus(logits.float() + bias)

    def rule_inputs(self, convolved: Tensor, log_decay: Tensor, beta_logits: Tensor) -> RuleInputs:
        *queries_and_keys, values = F.silu(convolved).split(list(self.convolved.values()), -1)
        repeats = self.value_heads // self.heads
        queries, keys = (
            each.unflatten(-1, (self.heads, -1)).repeat_interleave(repeats, 1) for each in queries_and_keys
        )
        return RuleInputs(queries, keys, values.unflatten(-1, (self.value_heads, -1)), log_decay, beta_logits.sigmoid())

    def gated(self, normed: Tensor, gate: Tensor) -> Tensor:
        """The input of the output projection, from the heads' normalised outputs."""
        return (normed.flatten(1) * F.silu(gate.float())).to(gate.dtype)

    def forward(self, hidden: Tensor, weights: Tensors, rotations: Rotations, attend: Callable[..., Tensor]) -> Tensor:
        mixed, gate, beta_logits, decay_logits = self.split(linear(hidden, weights["in_proj"]))
        log_decay = self.log_decay(decay_logits, weights["log_decay_rate"], weights["decay_bias"])
        output = attend(mixed, log_decay, beta_logits, convolution=weights["convolution"])
        return linear(self.gated(self.norm(output, weights["out_norm"]), gate), weights["out_proj"])

    def decode_cache(self, rows: DecodeRows, dtype: torch.dtype) -> "RecurrentState":
        return RecurrentState(self, rows, dtype)

    def slot_cache(self, device: torch.device, dtype: torch.dtype) -> "SlotStates":
        return SlotStates(self, device, dtype)


def convolve(sequences: Tensor, filters: Tensor) -> Tensor:
    """Convolve `[batch, tokens, channels]`. The first tokens are only read, and have no output of their own."""
    return F.conv1d(sequences.mT, filters[:, None], groups=len(filters)).mT


class _States:
    """One layer's states and its convolution's latest inputs."""

    def __init__(self, attention: GatedDeltaNet, count: int, device: torch.device, dtype: torch.dtype) -> None:
        self._attention = attention
        state = (attention.value_heads, attention.key_dim, attention.value_dim)
        recent = (attention.convolution_width - 1, sum(attention.convolved.values()))
        self._states = torch.zeros(count, *state, device=device, dtype=torch.float32)
        self._recent = torch.zeros(count, *recent, device=device, dtype=dtype)

    def _prefill(self, rows: DecodeRows, targets: slice | Tensor, inputs: Sequence[Tensor], filters: Tensor) -> Tensor:
        """Run the prompts that `rows` is prefilling, and store what they leave at `targets`."""
        mixed, log_decay, beta_logits = inputs
        lengths = rows.prompt_lengths[rows.prefilling]
        earlier = self._recent.shape[1]
        padded = F.pad(rows.padded(mixed), (0, 0, earlier, 0))
        self._recent[targets] = torch.stack(
            [prompt[length : length + earlier] for prompt, length in zip(padded, lengths, strict=True)]
        )
        convolved = convolve(padded, filters)[rows.prefill_index]
        output, states = ChunkedRule(lengths, mixed.device)(
            self._attention.rule_inputs(convolved, log_decay, beta_logits)
        )
        self._states[targets] = states
        return output

    def _advance(self, inputs: Sequence[Tensor], filters: Tensor) -> tuple[Tensor, Tensor]:
        """Advance the first rows' states in place. Returns their output, and the convolution's latest inputs."""
        mixed, log_decay, beta_logits = inputs
        seen = torch.cat([self._recent[: len(mixed)], mixed[:, None]], 1)
        convolved = (seen.float() * filters.T).sum(1).to(mixed.dtype)
        rule_inputs = self._attention.rule_inputs(convolved, log_decay, beta_logits)
        return delta_rule.step(rule_inputs, self._states[: len(mixed)]), seen[:, 1:]

    def copy_rows(self, sources: Tensor, targets: Tensor) -> None:
        self._states[targets] = self._states[sources]
        self._recent[targets] = self._recent[sources]


class SlotStates(_States):
    """The states of rows that decode in steps of a fixed shape."""

    def __init__(self, attention: GatedDeltaNet, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(attention, 0, device, dtype)

    def grow(self, rows: int, pages: int) -> None:
        self._states = grown(self._states, rows)
        self._recent = grown(self._recent, rows)

    def prefill(self, joining: Joining, *inputs: Tensor, **weights: Tensor) -> Tensor:
        prompts = joining.prompts
        return self._prefill(prompts, joining.first_rows[prompts.prefilling], inputs, weights["convolution"])

    def decode(self, table: PageTable, *inputs: Tensor, **weights: Tensor) -> Tensor:
        output, recent = self._advance(inputs, weights["convolution"])
        self._recent[: len(recent)] = recent
        return output

    def clear_row(self, row: int) -> None:
        self._states[row].zero_()
        self._recent[row].zero_()


class RecurrentState(_States):
    """The states of one decode batch. Each row starts from a copy of its prompt's."""

    def __init__(self, attention: GatedDeltaNet, rows: DecodeRows, dtype: torch.dtype) -> None:
        super().__init__(attention, len(rows.padding), rows.padding.device, dtype)
        self._rows = rows

    def prefill(self, *inputs: Tensor, **weights: Tensor) -> Tensor:
        return self._prefill(self._rows, self._rows.prefilling, inputs, weights["convolution"])

    def decode(self, *inputs: Tensor, **weights: Tensor) -> Tensor:
        if self._rows.decoded == 1:
            self._states = self._states[self._rows.prompt_of_row]
            self._recent = self._recent[self._rows.prompt_of_row]
        output, self._recent = self._advance(inputs, weights["convolution"])
        return output

    def move_rows(self, sources: Tensor, targets: Tensor) -> None:
        if not self._rows.decoded:  # The rows have no states of their own yet.
            return
        self.copy_rows(sources, targets)
        self._states = self._states[: len(self._rows.prompt_of_row)]
        self._recent = self._recent[: len(self._rows.prompt_of_row)]
