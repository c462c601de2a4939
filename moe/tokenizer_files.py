"""Loads a model's tokenizer as its files describe it, and corrects the files that would mislead transformers."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from moe.durable import write_json
from moe.errors import ModelError
from moe.folder import ModelFolder, read_json

REPLY = "<<reply>>"
OBSERVATION = "<<observation>>"
PROBE_CHAT = [
    {"role": "user", "content": "?"},
    {"role": "assistant", "content": REPLY},
    {"role": "user", "content": OBSERVATION},
]
"""Rendering this chat, or its first turns, shows what a template writes around each turn."""

_VOCABULARY_FILES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken")
_GENERIC_CLASS = "PreTrainedTokenizerFast"
# transformers chooses Qwen's class by the model's type, so another label would change nothing.
_CLASSES_TO_KEEP = (_GENERIC_CLASS, "TokenizersBackend", "Qwen2Tokenizer", "Qwen2TokenizerFast")


def load_tokenizer(model: ModelFolder, trust_remote_code: bool) -> Any:
    """A transformers tokenizer. Unless the model brings its own tokenizer code, tokenizer.json is taken as it is.

    AutoTokenizer would build the class that tokenizer_config.json names. Such a class takes only the vocabulary from
    tokenizer.json, and has its own rules for splitting and joining text.
    """
    from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast

    # transformers would make up an empty tokenizer.
    if not any(any(model.path.glob(pattern)) for pattern in _VOCABULARY_FILES):
        raise ModelError(f"{model.source} has no tokenizer files, such as tokenizer.json")
    settings = _read_if_present(model.path / "tokenizer_config.json")
    try:
        if _is_described_by_json(model.path, settings):
            # transformers ignores this setting beside a tokenizer.json, and DeepSeek asks for a start token only here.
            start = {"add_bos_token": True} if settings.get("add_bos_token") else {}
            return PreTrainedTokenizerFast.from_pretrained(model.path, **start)
        # transformers has no config class for Ling, and a tokenizer needs none.
        options = {"config": PreTrainedConfig()} if model.config.get("model_type") == "bailing_moe" else {}
        return AutoTokenizer.from_pretrained(model.path, trust_remote_code=trust_remote_code, **options)
    except Exception as error:  # The tokenizers library raises no narrower kind.
        reason = str(error).strip().partition("\n")[0].rstrip(". ")
        if "trust_remote_code" in str(error):
            reason += ". If you trust its code, set model.trust_remote_code=true"
        raise ModelError(f"cannot load the tokenizer of {model.source}: {reason}") from None


def declared_stop_tokens(model: ModelFolder, tokenizer: Any) -> frozenset[int]:
    """The end-of-sequence tokens of the model's configs and of its tokenizer."""
    return frozenset(model.stop_token_ids() | {tokenizer.eos_token_id}) - {None}


def undeclared_end_of_turn(tokenizer: Any, declared: Collection[int]) -> int | None:
    """The token with which the chat template ends the assistant's turn, unless it writes a declared stop token there.

    A base model often comes with its chat model's template, but declares only the end of a document.
    """
    at_the_end = ids_after_reply(tokenizer, turns=2)
    between_turns = ids_after_reply(tokenizer, turns=3)
    if any(token in declared for token in between_turns):
        return None
    added = tokenizer.added_tokens_decoder
    # A template that writes nothing at the end leaves it to the next role's token to end the turn.
    for token in [*at_the_end, *between_turns]:
        text = str(added.get(token, "")).lower()
        if text and (added[token].special or "end" in text) and not re.search("think|answer", text):
            return None if token in declared else token
    return None


def ids_after_reply(tokenizer: Any, turns: int) -> list[int]:
    """What the template writes after the reply in the first `turns` of PROBE_CHAT, up to any next message."""
    with suppress(TemplateError, TypeError, ValueError):  # A template is a program, and may refuse this chat.
        if tokenizer.chat_template:
            text = tokenizer.apply_chat_template(PROBE_CHAT[:turns], tokenize=False)
            return tokenizer.encode(text.partition(REPLY)[2].partition(OBSERVATION)[0], add_special_tokens=False)
    return []


def correct_tokenizer_files(model: ModelFolder, exported: Path) -> None:
    """Rewrites an exported model's settings, so that transformers encodes and stops as the trainer does."""
    try:
        settings = _read_if_present(exported / "tokenizer_config.json")
        if not _is_described_by_json(exported, settings):
            return
        tokenizer = load_tokenizer(replace(model, path=exported), trust_remote_code=False)
    except ModelError:  # Training on saved rollouts needs no tokenizer.
        return
    if settings.get("tokenizer_class", _GENERIC_CLASS) not in _CLASSES_TO_KEEP:
        # In transformers 4 the generic class also returns token types, which `generate` refuses.
        inputs = {"model_input_names": ["input_ids", "attention_mask"]}
        write_json(exported / "tokenizer_config.json", inputs | settings | {"tokenizer_class": _GENERIC_CLASS})
    declared = declared_stop_tokens(model, tokenizer)
    end_of_turn = undeclared_end_of_turn(tokenizer, declared)
    if end_of_turn is not None:
        path = exported / "generation_config.json"
        write_json(path, _read_if_present(path) | {"eos_token_id": [*sorted(declared), end_of_turn]})


def _is_described_by_json(folder: Path, settings: dict[str, Any]) -> bool:
    return (folder / "tokenizer.json").exists() and not settings.get("auto_map")


def _read_if_present(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
