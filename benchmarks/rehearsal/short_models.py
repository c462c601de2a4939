"""Cuts a model to a few layers, among which are all its kinds of layer."""

from collections import Counter
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from moe.architecture import LayerSpec, Mlp
from moe.families import family_of, read_config
from moe.folder import ModelFolder
from moe.gated_delta import GatedDeltaNet


def with_layers(model: ModelFolder, layers: int) -> ModelFolder:
    """The same model with this number of layers. If that is too few for all its kinds, the rarest are left out."""
    specs = model.architecture.layer_specs
    kinds = [spec for spec, _ in Counter(specs).most_common(layers)]
    kept = sorted([*kinds, *islice(cycle(reversed(specs)), layers - len(kinds))], key=specs.index)
    dense = [number for number, spec in enumerate(kept) if isinstance(spec.mlp, Mlp)]
    family = family_of(model.config)
    fields: dict[str, Any] = {
        "num_hidden_layers": layers,
        "layer_types": list(map(_layer_type, kept)) if family.other_layer_types else None,
        # Families have these ways to say which layers are dense.
        "first_k_dense_replace": len(dense),
        "mlp_layer_types": ["dense" if number in dense else "sparse" for number in range(layers)],
        "mlp_only_layers": dense,
        "decoder_sparse_step": 1,
    }
    fields = {name: value for name, value in fields.items() if name in type(family).model_fields}
    text = model.config.get("text_config")
    config = model.config | ({"text_config": text | fields} if text else fields)
    architecture, table = read_config(config, model.source)
    return replace(model, config=config, architecture=architecture, table=table)


def _layer_type(spec: LayerSpec) -> str:
    if isinstance(spec.attention, GatedDeltaNet):
        return "linear_attention"
    return "sliding_attention" if spec.attention.window else "full_attention"
