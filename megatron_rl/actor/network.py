"""One rank's part of a model in training: its stages and its optimizer. The actor and the critic extend it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from megatron_rl.actor import weights
from megatron_rl.actor.adapter import RankAdapter
from megatron_rl.actor.micro_batch import PackState
from megatron_rl.actor.model import build_stages
from megatron_rl.actor.offload import OffloadedTensors
from megatron_rl.actor.optimizer import Optimizer, wrap_data_parallel
from megatron_rl.actor.passes import LossFunction, PackRunner, reports_tokens
from megatron_rl.actor.shared_base import SharedBase
from megatron_rl.algorithms.totals import Metrics, combine
from megatron_rl.runtime.run_spec import RunSpec
from moe.reader import PartReader


class Network(PackRunner):
    def __init__(
        self,
        run_spec: RunSpec,
        device: torch.device,
        head: Callable[..., Tensor],
        reader: PartReader,
        shared: SharedBase | None = None,
    ) -> None:
        """`reader` has the starting weights. With `shared`, the stages use the policy's copy of them."""
        super().__init__(run_spec, device, head)
        self._bare_stages = shared.build_stages(run_spec, device, reader) if shared else build_stages(run_spec, device)
        self._model_slices = weights.parameter_slices(self._bare_stages, run_spec)
        self._borrowed = list(shared.parameters.values()) if shared else []
        if not shared:
            weights.load(self._model_slices, reader)
        for each in self._model_slices:
            if each.piece.part in run_spec.frozen:
                each.parameter.requires_grad_(False)
        self._adapter = RankAdapter(self._bare_stages, self._model_slices, run_spec) if run_spec.adapter else None
        self._slices = [*self._model_slices, *(self._adapter.slices if self._adapter else [])]
        self._stages = wrap_data_parallel(self._bare_stages, run_spec)
        self._optimizer = Optimizer(self._stages, run_spec)
        if run_spec.is_branch and run_spec.dtype != torch.float32:
            weights.load_masters(self._model_slices, self._optimizer.shards(), reader)
        self._offloaded_weights = OffloadedTensors(borrowed=shared.offloaded if shared else None)
        self._offloaded_state = OffloadedTensors()
        self._offloaded_gradients = OffloadedTensors(keep_values=False)

    def close(self) -> None:
        """Megatron's gradient hooks tie each wrapper into a cycle through autograd, which Python cannot collect."""
        for stage in self._stages:
            vars(stage).clear()

    def is_finite(self) -> bool:
        self._optimizer.finish_gather()
        weights = [weight.detach() for stage in self._stages for weight in stage.parameters() if weight.requires_grad]
        return not weights or bool(torch.stack([each.sum(dtype=torch.float32) for each in weights]).isfinite().all())

    def _offload(self, keep_weights: bool, others: Sequence[Tensor] = (), with_weights: Sequence[Tensor] = ()) -> None:
        """`others` leave and return with the optimizer's state, and `with_weights` with the weights."""
        self._optimizer.finish_gather()
        own = [parameter for stage in self._stages for parameter in stage.parameters()]
        self._offloaded_gradients.offload(self._optimizer.gradients())
        self._offloaded_state.offload([*self._optimizer.state(), *others], keep=own)
        if not keep_weights:
            self._offloaded_weights.offload([*own, *with_weights], keep=self._borrowed)

    def _wake(self, gradients: bool) -> None:
        self._optimizer.finish_gather()
        self._offloaded_weights.restore()
        self._offloaded_state.restore()
        if gradients:
            self._offloaded_gradients.restore()

    def _forward_backward(self, mini_batch: Sequence[PackState], loss_function: LossFunction) -> tuple[float, Metrics]:
        """Compute a mini-batch's gradient. Returns its norm, and sums that the driver adds over ranks."""
        self._optimizer.zero_grad()
        results = []
        if packs := [state for state in mini_batch if not state.pack.needs_backward]:
            counts_load = True  # These packs are part of the update, though they add no gradient.
            with torch.no_grad():
                results += self._run(self._stages, packs, loss_function, counts_load)
        if packs := [state for state in mini_batch if state.pack.needs_backward]:
            results += self._run(self._stages, packs, loss_function)
        reported = results if reports_tokens() else []
        return self._optimizer.gradient_norm(), combine(_read_sums(reported))


def _read_sums(packs: Sequence[dict[str, Tensor]]) -> list[Metrics]:
    """Each pack's sums as numbers. Those on a GPU come over in one copy, since the host waits for each copy."""
    on_gpu = [value.double() for sums in packs for value in sums.values() if value.is_cuda]
    copied = iter(torch.stack(on_gpu).tolist() if on_gpu else [])
    return [{name: next(copied) if value.is_cuda else value.item() for name, value in sums.items()} for sums in packs]
