"""Gathers a sharded optimizer's updated parameters while the next forward pass runs, a layer ahead of it.

Megatron's own hooks wait for a parameter when its module is called. Our head, experts and adapters read parameters of
modules that are never called, so these hooks wait for whole layers.
"""

from functools import partial
from typing import Any

from megatron.core.distributed import DistributedDataParallel


class ParameterGather:
    """For one stage. Every data-parallel replica must make the same calls, since each may start a collective."""

    def __init__(self, stage: DistributedDataParallel) -> None:
        stage.disable_forward_pre_hook(param_sync=False)
        model = stage.module
        decoder = model.decoder
        in_order = [model.embedding if model.pre_process else None, *decoder.layers, decoder.final_layernorm]
        modules = [module for module in in_order if module is not None]
        buckets: dict[Any, None] = {}
        needs = []
        for module in [*modules, model]:
            own = (stage.param_to_bucket_group[each] for each in module.parameters() if each.requires_grad)
            buckets |= dict.fromkeys(own)
            needs.append(len(buckets))
        self._buckets = list(buckets)
        """Megatron's bucket groups, in the order in which a forward pass needs them."""
        self._started = len(buckets)
        self._finished = len(buckets)
        for module, needed, needed_next in zip(modules, needs, needs[1:], strict=False):
            module.register_forward_pre_hook(partial(self._advance, needed, max(needed + 1, needed_next)))
        decoder.register_forward_hook(lambda *_: self.finish())  # The head comes next.

    def begin(self) -> None:
        """Call this when each replica has updated its own range of the parameters."""
        assert self._finished == len(self._buckets)
        self._started = 0
        self._finished = 0
        self._advance(needed=0, wanted=1)

    def finish(self) -> None:
        """Make all the parameters current, for anything that reads them outside a forward pass."""
        self._advance(len(self._buckets), len(self._buckets))

    def _advance(self, needed: int, wanted: int, *_: object) -> None:
        """Start to gather the first `wanted` buckets, and wait for the first `needed`."""
        for bucket in self._buckets[self._started : wanted]:
            bucket.start_param_sync()
            self._started += 1
        for bucket in self._buckets[self._finished : needed]:
            bucket.start_param_sync(force_sync=True)  # For a gather that has started, this only waits.
            self._finished += 1
