"""The typed configuration. Nothing here imports torch, so mistakes are reported at once."""

from megatron_rl.config.loading import config_tree, dump_config, load_config, shipped_configs
from megatron_rl.config.schema import Config

__all__ = ["Config", "config_tree", "dump_config", "load_config", "shipped_configs"]
