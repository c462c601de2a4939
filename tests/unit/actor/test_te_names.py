"""The weight table under Transformer Engine's parameter names, which are derived here from Megatron's own source."""

import inspect
import re
from unittest import mock

import pytest

from megatron_rl.actor.placement import RankMap, Split
from megatron_rl.runtime.hardware import Hardware
from megatron_rl.runtime.run_spec import resolve_run_spec
from megatron_rl.workers.worker import Worker
from moe.architecture import Experts
from moe.grouped_query import GroupedQuery
from moe.opening import open_model
from tests.support import tiny
from tests.support.harness import configure, start_policy


def te_name(name, routed, has_stock_attention):
    from megatron.core.models.gpt import gpt_layer_specs as specs
    from megatron.core.transformer.identity_op import IdentityOp
    from megatron.core.transformer.moe.experts import TEGroupedMLP

    with mock.patch.multiple(specs, HAVE_TE=True, TESpecProvider=mock.MagicMock()):
        te_layer = specs.get_gpt_layer_with_transformer_engine_submodules(num_experts=12 if routed else None)
    # Megatron saves plain layers under Transformer Engine's names. A norm is fused where the spec has none of its own.
    for plain, fused in specs.get_gpt_layer_local_submodules().sharded_state_dict_keys_map.items():
        if getattr(te_layer, plain.rstrip(".")) is IdentityOp and (has_stock_attention or "mlp" in fused):
            name = name.replace(plain, fused)
    [grouped] = re.findall(r"f'(\{name\}\.weight\{i\})'", inspect.getsource(TEGroupedMLP.sharded_state_dict))
    [bias] = re.findall(r"f'(\{name\}\.bias\{i\})'", inspect.getsource(TEGroupedMLP.sharded_state_dict))
    name = re.sub(r"local_experts\.(\d+)\.(\w+)\.bias", lambda found: bias.format(name=found[2], i=found[1]), name)
    return re.sub(r"local_experts\.(\d+)\.(\w+)\.weight", lambda found: grouped.format(name=found[2], i=found[1]), name)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_both_namings_hold_the_same_pieces(tiny_model, family):
    config, folder = configure(tiny_model(family)), open_model(tiny_model(family))
    start_policy(config)
    from megatron_rl.actor.model import build_stages

    device, model = Worker(config).device, folder.architecture
    [stage] = build_stages(resolve_run_spec(config, folder, Hardware.of(device), 1), device)
    whole = RankMap(model, tensor=Split(), expert=Split(), expert_tensor=Split())
    sharded = RankMap(model, tensor=Split(1, 2), expert=Split(1, 2), expert_tensor=Split())
    found, renamed = set(), 0
    for name, _ in stage.named_parameters():
        layer = re.match(r"decoder\.layers\.(\d+)", name)
        spec = model.layer_specs[int(layer[1]) if layer else 0]
        other = te_name(name, isinstance(spec.mlp, Experts), isinstance(spec.attention, GroupedQuery))
        renamed += other != name
        found |= {piece.part for piece in whole.pieces(other)}
        assert whole.pieces(other) == whole.pieces(name)
        if not re.search(r"local_experts\.([6-9]|1\d)", name):  # A rank of two holds six.
            assert sharded.pieces(other) == sharded.pieces(name)
    routed_layers = len(model.experts.layers) if model.experts else 0
    stock_layers = sum(isinstance(spec.attention, GroupedQuery) for spec in model.layer_specs)
    in_an_expert = 4 if family == "gpt_oss" else 2
    assert renamed == stock_layers + (model.layers - routed_layers) + in_an_expert * 12 * routed_layers
    assert found == {part for part in model.part_shapes() if part.role != "router_bias"}
