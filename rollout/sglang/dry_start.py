"""Goes through an SGLang server's startup as rank 0, without weights, kernels or other ranks, to find bad settings.

Import this module after `prepare_process`, and call `start` at most once in a process.
"""

import importlib
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest import mock

import torch
import torch.distributed as dist
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import AttentionArch, ModelConfig
from sglang.srt.distributed import bootstrap, parallel_state
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.moe import initialize_moe_config
from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config
from sglang.srt.model_executor.runner_backend.utils import resolve_decode_backend, resolve_prefill_backend
from sglang.srt.model_loader import loader
from sglang.srt.runtime_context import SpawnRanks, attention_backends, get_exec, get_parallel, publish
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore


def import_models(class_names: Collection[str]) -> None:
    """Makes SGLang import only the models with these class names, instead of all its 200 or so."""
    [folder] = importlib.import_module("sglang.srt.models").__path__
    sources = {file.stem: file.read_text("utf-8") for file in Path(folder).glob("*.py")}
    others = [stem for stem, text in sources.items() if not any(f"class {name}(" in text for name in class_names)]
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(others)
    importlib.import_module("sglang.srt.models.registry")


def start(server_args: Any) -> None:
    """Raises the error, if any, that would stop a server with these resolved arguments."""
    publish(server_args, role="scheduler", ranks=SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
    model_config = ModelConfig.from_server_args(server_args)
    with _OnMetaDevice():
        _init_fake_groups(server_args)
        if torch.cuda.is_available():
            _choose_cuda_graphs()
        _choose_attention(server_args, model_config)
        _build_model(model_config)


class _OnMetaDevice(TorchFunctionMode):
    """Puts every tensor that is meant for a GPU on the meta device."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        device = kwargs.get("device")
        if isinstance(device, int) or "cuda" in str(device):
            kwargs["device"] = "meta"
        return func(*args, **kwargs)


def _init_fake_groups(server_args: Any) -> None:
    dist.init_process_group("fake", rank=0, world_size=get_parallel().tp_size, store=FakeStore())
    original_init = parallel_state.GroupCoordinator.__init__

    def without_communicators(group: Any, **options: Any) -> None:
        original_init(group, **options | {name: False for name in options if name.startswith("use_")})

    def fake_group(ranks: list[int], **_: Any) -> Any:
        return dist.distributed_c10d.new_group(ranks, backend="fake")

    with (
        mock.patch.object(parallel_state.GroupCoordinator, "__init__", without_communicators),
        mock.patch.object(dist, "new_group", fake_group),
    ):
        bootstrap._init_parallel_groups(backend="fake", dist_init_method="", server_args=server_args, gpu_id=0)


def _build_model(model_config: Any) -> None:
    """Builds the model on the meta device. Its layers raise on sizes that do not suit the ranks or the kernels."""
    initialize_moe_config()
    initialize_fp8_gemm_config()
    bootstrap.init_layer_runtime(model_config=model_config)
    torch.set_default_dtype(model_config.dtype)
    load_config = LoadConfig()
    with torch.device("meta"):
        loader._initialize_model(model_config, load_config, loader._get_quantization_config(model_config, load_config))


class _BackendChosen(Exception):
    """Stops the setup of an attention backend once it is chosen, just before it would allocate its buffers."""


def _choose_attention(server_args: Any, model_config: Any) -> None:
    def stop(*args: Any, **kwargs: Any) -> NoReturn:
        raise _BackendChosen

    runner = SimpleNamespace(
        use_mla_backend=model_config.attention_arch == AttentionArch.MLA,
        init_new_workspace=False,
        model_config=model_config,
        server_args=server_args,
        kv_cache_dtype=model_config.dtype,
    )
    if "trtllm_mha" in attention_backends() and getattr(model_config.hf_config, "attn_logit_softcapping", None):
        raise ValueError(
            "trtllm_mha ignores this model's soft cap on attention scores. Choose another attention_backend"
        )
    AttentionBackend.__new__ = stop
    for name in set(attention_backends()):
        with suppress(_BackendChosen):
            ATTENTION_BACKENDS[name](runner)


def _choose_cuda_graphs() -> None:
    graphs = get_exec().graph.cuda_graph_config
    runner = SimpleNamespace(model_runner=SimpleNamespace(device="cuda"), device_module=torch.cuda)
    if graphs.decode.backend != "disabled":
        resolve_decode_backend(runner)
    if graphs.prefill.backend != "disabled":
        resolve_prefill_backend(runner)
