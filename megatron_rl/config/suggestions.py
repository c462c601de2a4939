"""Says what to write in place of an unknown key. A key with another meaning would be worse than no suggestion."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher

from megatron_rl.config.verl import find_counterpart
from moe.errors import nearest

_SIMILAR = 0.75
"""One wrong letter in four. `max` and `min`, or `top_p` and `top_k`, are further apart."""
# These sections are about the policy's training, so a key in the wrong one of them still has one meaning.
_GENERAL_SECTIONS = ("", "model", "data", "rollout", "algorithm", "optimizer", "trainer")
# In these, a name that sounds general means something else, as in critic.warmup_steps.
_SPECIAL_SECTIONS = (
    "algorithm.process_reward.",
    "critic.",
    "evaluation.",
    "judge.",
    "reward.",
    "sandbox.",
    "sft.",
    "slurm.",
    "data.train.",
    "data.eval.",
)
_CLEAR_WORDS = ("lr", "seed", "steps", "temperature")
"""The one-word keys that mean the same in any section, as `name`, `epochs` and `offload` do not."""


def suggestion(key: str, valid: Sequence[str]) -> str:
    """A sentence that names the right key, or else the page that lists the keys."""
    if counterpart := find_counterpart(key):
        note = f". {counterpart.note}" if counterpart.note else ""
        return f"It is verl's, and here the key is {counterpart.key}{note}"
    if meant := likely_key(key, valid):
        return f"The nearest valid key is {meant}"
    if "lora" in _words(key):
        return "The keys of model.lora are rank, alpha, targets and path. See docs/lora.md"
    return "docs/configuration.md lists the keys, and docs/migrating.md compares them with verl's and slime's"


def likely_key(key: str, valid: Sequence[str]) -> str | None:
    """The valid key that `key` most likely means, if there is one."""
    short = key.replace("learning_rate", "lr")
    return _misplaced(short, valid) or _misspelt(short, valid)


def _misplaced(key: str, valid: Sequence[str]) -> str | None:
    """The only key with this name, in another section."""
    section, _, name = key.rpartition(".")
    if section not in _GENERAL_SECTIONS or not ("_" in name or name in _CLEAR_WORDS):
        return None
    found = [each for each in valid if each.endswith(f".{name}") and not each.startswith(_SPECIAL_SECTIONS)]
    return found[0] if len(found) == 1 else None


def _misspelt(key: str, valid: Sequence[str]) -> str | None:
    """The key that has the same words, but for slips of the finger."""
    words = _words(key)
    found = [each for each in valid if _are_alike(words, _words(each))]
    return nearest(key, found) if found else None


def _words(key: str) -> list[str]:
    return re.split(r"[._-]", key.lower())


def _are_alike(words: list[str], others: list[str]) -> bool:
    if len(words) != len(others):
        return "".join(words) == "".join(others)
    return all(map(_is_spelling_of, words, others))


def _is_spelling_of(word: str, other: str) -> bool:
    if max(len(word), len(other)) < 4:  # In an abbreviation, such as ep or edp, every letter has a meaning.
        return word == other
    return word[:1] == other[:1] and SequenceMatcher(None, word, other).ratio() >= _SIMILAR
