"""Resolves `model.freeze` and `router.freeze` to parts of the model."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from megatron_rl.config.trainer import RouterConfig
from megatron_rl.utils.errors import ConfigError
from moe.errors import nearest
from moe.weights import Part, StoredTensor

_FUSED_ROLES: list[tuple[str, ...]] = [("q", "k", "v"), ("q_bias", "k_bias", "v_bias")]
_FUSED_ROLES += [(f"{kind}_gate", f"{kind}_up") for kind in ("dense", "shared", "expert")]
_PARTNERS = {role: roles for roles in _FUSED_ROLES for role in roles}


def frozen_parts(table: Mapping[str, StoredTensor], patterns: Sequence[str], router: RouterConfig) -> frozenset[Part]:
    """Patterns are shell globs over the checkpoint's tensor names."""
    names = {part: name for name, stored in table.items() for part in stored.parts}
    held = {"router": router.freeze, "router_bias": not router.bias_update_rate}
    frozen = {part for part in names if held.get(part.role)}
    for pattern in patterns:
        matched = {part for part, name in names.items() if fnmatchcase(name, pattern)}
        if not matched:
            raise ConfigError(
                f"model.freeze: '{pattern}' matches no tensor. A pattern must match a whole name, "
                f"such as {nearest(pattern, table)}, with * for any text"
            )
        frozen |= matched
    for part in frozen:
        for partner in (part._replace(role=role) for role in _PARTNERS.get(part.role, ())):
            if partner not in frozen:
                raise ConfigError(
                    f"model.freeze covers {names[part]} but not {names[partner]}. "
                    "Megatron keeps them in one matrix: freeze both or neither"
                )
    if all(part in frozen or part.role == "router_bias" for part in names):
        raise ConfigError("model.freeze leaves nothing to train")
    return frozenset(frozen)
