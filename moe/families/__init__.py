"""Model families. Each file here defines one `Family` subclass, and is found by being here."""

import importlib
import pkgutil
from typing import Any

from pydantic import ValidationError

from moe.architecture import Architecture
from moe.errors import ModelError
from moe.families.base import Family
from moe.weights import StoredTensor, weight_table


def read_config(config: dict[str, Any], source: str) -> tuple[Architecture, dict[str, StoredTensor]]:
    """The architecture and the weight table that a Hugging Face `config.json` describes."""
    families = _families()
    # Ling-lite and Ling 2 share a model_type, so only the class name tells them apart.
    name = next(iter(config.get("architectures") or []), None)
    if name not in families:
        raise ModelError(f"{source}: architecture {name} is not supported. Supported: {', '.join(sorted(families))}")
    try:
        architecture = families[name].model_validate(config).architecture()
    except ValidationError as error:
        problems = "; ".join(_describe(dict(problem)) for problem in error.errors())
        raise ModelError(f"{source}: this {name} is not supported: {problems}") from None
    if problem := _inconsistency(architecture):
        raise ModelError(f"{source}: {problem}")
    return architecture, weight_table(architecture, families[name].weight_names)


def _families() -> dict[str, type[Family]]:
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    members = [member for module in modules for member in vars(module).values() if isinstance(member, type)]
    return {member.class_name: member for member in members if issubclass(member, Family) and member is not Family}


def _describe(problem: dict[str, Any]) -> str:
    field = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"{field} is missing"
    if problem["type"] == "extra_forbidden":
        return f"{field} is not implemented"
    return f"{field} is {problem['input']!r} ({problem['msg']})" if field else str(problem["msg"])


def _inconsistency(model: Architecture) -> str | None:
    if model.heads % model.kv_heads:
        return f"{model.heads} attention heads do not divide into {model.kv_heads} key-value heads"
    experts = model.experts
    if experts is None:
        return None
    if experts.count % experts.groups or experts.top_groups > experts.groups:
        return (
            f"{experts.count} experts cannot form {experts.groups} equal groups of which {experts.top_groups} are kept"
        )
    if experts.top_groups < experts.groups == experts.count:
        return "a group of experts is scored by its best two, so n_group must be at most half of num_experts"
    if experts.top_k > (reachable := experts.count // experts.groups * experts.top_groups):
        return f"each token needs {experts.top_k} experts, but can reach only {reachable}"
    return None
