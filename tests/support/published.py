"""Rewrites tiny models in the forms in which large ones are published: quantised, and with prediction layers.

A function that quantises also returns what the tensors stand for, computed value by value or block by block.
"""

import json
import re
import shutil
from itertools import product
from math import ceil

import torch
from safetensors.torch import save_file

from tests.support.references import stored_tensors

BLOCK = (10, 20)
"""It divides few of a tiny model's sizes."""
_PROJECTION = re.compile(r"(?<!eh)_proj(_with_mqa|_qkvz?|_z)?\.weight$|\.query_key_value\.weight$")


def rewritten(source, target, tensors, **config):
    """A copy of a model's folder with other tensors, and with these fields added to its config."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file({name: each.contiguous().clone() for name, each in tensors.items()}, target / "model.safetensors")
    (target / "config.json").write_text(json.dumps(config_of(source) | config))
    return target


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def quantized_blocks(matrix, block, scale_type=torch.float32):
    """A matrix's FP8 values, their scales, and the matrix that they stand for."""
    height = block[0] or matrix.shape[0]
    width = block[1] or matrix.shape[1]
    scales = torch.empty(ceil(matrix.shape[0] / height), ceil(matrix.shape[1] / width), dtype=scale_type)
    values = torch.empty(matrix.shape, dtype=torch.float8_e4m3fn)
    meant = torch.empty(matrix.shape)
    for row, column in product(*map(range, scales.shape)):
        place = slice(row * height, (row + 1) * height), slice(column * width, (column + 1) * width)
        scale = matrix[place].abs().max().float() / 400
        if scale_type.itemsize == 1:
            exponent = ceil(scale.log2())
            scales.view(torch.uint8)[row, column] = exponent + 127
            factor = 2.0**exponent
        else:
            scales[row, column] = scale
            factor = scales[row, column].float()
        values[place] = (matrix[place] / factor).to(torch.float8_e4m3fn)
        meant[place] = values[place].float() * factor
    return values, scales, meant


def write_fp8(source, target, block=BLOCK, scale_type=torch.float32, scale_name="_scale_inv", section=None):
    """Quantises the projections, as DeepSeek does. Returns the unquantised model's tensors."""
    stored = stored_tensors(source)
    meant = dict(stored)
    for name in filter(_PROJECTION.search, meant):
        stored[name], stored[name + scale_name], meant[name] = quantized_blocks(stored[name], block, scale_type)
    section = section or {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    rewritten(source, target, stored, quantization_config=section)
    return meant


def write_mxfp4(source, target):
    """Gives a gpt-oss random MXFP4 experts. Its widths must be multiples of 32. Returns the unquantised tensors."""
    stored = stored_tensors(source)
    meant = dict(stored)
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in stored if re.search(r"experts\.\w+_proj$", name)]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=generator)
        exponents = torch.randint(-6, -3, codes.shape[:-1], generator=generator)
        # A code has a sign, two bits of exponent and one of mantissa. With an exponent of 0 it is subnormal.
        sign, power, half = 1 - 2 * (codes >> 3), codes >> 1 & 3, (codes & 1) / 2
        values = sign * torch.where(power == 0, half, (1 + half) * 2.0 ** (power - 1))
        meant[name] = (values * 2.0 ** exponents[..., None]).flatten(2).mT.contiguous()
        stored[f"{name}_blocks"] = (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        stored[f"{name}_scales"] = (exponents + 127).to(torch.uint8)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    rewritten(source, target, stored, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": skipped})
    return meant


def with_prediction_layer(source, target):
    """Adds a multi-token prediction layer under the family's published names, in a mix of types."""
    tensors = stored_tensors(source)
    config = config_of(source)
    text = config.get("text_config", config)
    layers = text["num_hidden_layers"]
    hidden = text["hidden_size"]
    is_qwen = text["model_type"].startswith("qwen")
    prefix = "mtp.layers.0." if is_qwen else f"model.layers.{layers}."
    last = {name.partition(f"layers.{layers - 1}.")[2]: each for name, each in tensors.items()}
    added = {prefix + name: each.flip(0) for name, each in last.items() if name}
    joining = torch.randn(hidden, 2 * hidden, generator=torch.Generator().manual_seed(0)).bfloat16()
    added["mtp.fc.weight" if is_qwen else prefix + "eh_proj.weight"] = joining
    if text["model_type"].startswith(("deepseek", "glm")):
        added[prefix + "embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
        added[prefix + "shared_head.head.weight"] = tensors["lm_head.weight"]
    return rewritten(source, target, tensors | added, **{} if is_qwen else {"num_nextn_predict_layers": 1})
