"""An engine in plain torch, inside the trainer's process, for models that fit one device."""

from rollout.embedded.decoder import Decoder
from rollout.embedded.engine import EmbeddedEngine

__all__ = ["Decoder", "EmbeddedEngine"]
