"""The model's tokenizer and chat template."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jinja2 import TemplateError

from megatron_rl.data.problems import Problem
from megatron_rl.errors import ConfigError, DataError
from moe.errors import ModelError
from moe.folder import ModelFolder
from rollout.types import Ids

_VOCABULARY_FILES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken")


class Tokenizer:
    def __init__(self, model: ModelFolder, chat_template: bool, trust_remote_code: bool) -> None:
        from transformers import AutoTokenizer, PreTrainedConfig

        # transformers would make up an empty tokenizer.
        if not any(any(model.path.glob(pattern)) for pattern in _VOCABULARY_FILES):
            raise ModelError(f"{model.source} has no tokenizer files, such as tokenizer.json")
        # transformers has no config class for Ling, and a tokenizer needs none.
        options = {"config": PreTrainedConfig()} if model.config.get("model_type") == "bailing_moe" else {}
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(
                model.path, trust_remote_code=trust_remote_code, **options
            )
        except (ImportError, KeyError, OSError, ValueError) as error:
            hint = ". If you trust its code, set model.trust_remote_code=true" * ("trust_remote_code" in str(error))
            reason = str(error).strip().partition("\n")[0].rstrip(". ")
            raise ModelError(f"cannot load the tokenizer of {model.source}: {reason}{hint}") from None
        if chat_template and not self._tokenizer.chat_template:
            raise ConfigError(f"{model.source} has no chat template. Set data.chat_template=false for plain prompts")
        self._chat_template = chat_template
        self.stop_token_ids = frozenset(model.stop_token_ids() | {self._tokenizer.eos_token_id}) - {None}

    def encode(self, problems: Sequence[Problem]) -> list[Ids]:
        texts = [self._render(problem) for problem in problems]
        # A template writes its own start token. Plain text may already have one, too.
        start = self._tokenizer.bos_token
        marked = [self._chat_template or bool(start and text.startswith(start)) for text in texts]
        return [
            np.array(self._tokenizer.encode(text, add_special_tokens=not has_marks, verbose=False), np.int32)
            for text, has_marks in zip(texts, marked, strict=True)
        ]

    def decode(self, ids: Ids) -> str:
        """Models have more rows than tokenizers have tokens, and may sample one of the spare ids."""
        known = ids[ids < len(self._tokenizer)].tolist()
        return str(self._tokenizer.decode(known, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _render(self, problem: Problem) -> str:
        try:
            if self._chat_template:
                text = self._tokenizer.apply_chat_template(problem.messages, add_generation_prompt=True, tokenize=False)
            else:
                text = "\n\n".join(message["content"] for message in problem.messages)
            return str(text.encode().decode())
        except TemplateError as error:
            raise DataError(f"{problem.place}: the model's chat template refuses these messages: {error}") from None
        except UnicodeEncodeError:
            raise DataError(f"{problem.place}: the prompt holds half of a surrogate pair, which is not text") from None
