"""The typed configuration. Nothing here imports torch, so mistakes are reported at once."""

from megatron_rl.config.loading import dump_config, load_config, shipped_configs
from megatron_rl.config.schema import Config, config_tree

__all__ = ["Config", "config_tree", "dump_config", "load_config", "shipped_configs"]
