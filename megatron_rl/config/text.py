"""Parses YAML and command-line overrides into trees of strings.

YAML's own typing reads `1e-6` as text, `no` as false and `12:00:00` as 43200. Here every scalar but null stays text,
and the schema converts it by the key's declared type.
"""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import yaml

from megatron_rl.utils.errors import ConfigError
from rollout.limits import MAX_NESTING, TOO_DEEP

type Tree = dict[str, Any]
type Overrides = Iterable[str] | Mapping[str, Any]
"""Strings of the form `key=value`, or a mapping from dotted keys to values."""

_log = logging.getLogger(__name__)
MAX_YAML_CHARACTERS = 3_000_000  # Room for a list of all the 262,144 token ids of a large vocabulary.
_MAX_ALIASED_VALUES = 20_000
_FAST_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULL_TAG = "tag:yaml.org,2002:null"
_NULL_WORDS = ("", "~", "null", "Null", "NULL")
_NO_BREAK_SPACE = re.compile(r"^[ -]*(?:[a-z_.]+:)?\xa0", re.MULTILINE)


def parse_yaml(text: str, source: str) -> Tree:
    if space := _NO_BREAK_SPACE.search(text):  # Text that is copied from a web page often has them.
        line = text.count("\n", 0, space.start()) + 1
        _log.warning("%s, line %d has a no-break space, which YAML does not take for a space.", source, line)
    tree = _parse(text, source)
    if not isinstance(tree, dict | None):
        raise ConfigError(f"{source} must hold sections of keys, such as 'model: {{path: ...}}'")
    return tree or {}


def parse_overrides(overrides: Overrides) -> Tree:
    tree: Tree = {}
    if isinstance(overrides, Mapping):
        for key, given in overrides.items():
            _insert(tree, key, given, "the overrides")
        return tree
    for override in overrides:
        key, equals, text = override.lstrip("+").partition("=")
        if not equals or not key:
            raise ConfigError(f"'{override}' is not an override. Write key=value, such as optimizer.lr=1e-6")
        value: Any = None if text in _NULL_WORDS else text
        if text.startswith(("[", "{", '"', "'")):
            value = _parse(text, f"override {key}")
        _insert(tree, key, value, "the command line")
    return tree


def merge(base: Tree, changes: Tree) -> Tree:
    """Merge `changes` over `base`. Sections merge key by key, and anything else, lists included, is replaced."""
    merged = dict(base)
    for key, value in changes.items():
        both_sections = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if both_sections else value
    return merged


def leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted key, and its value."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def compose_yaml(text: str, source: str) -> Any:
    """The root node of a YAML document, or None if it is empty. A document that is past a limit is refused."""
    try:
        _require_within_limits(yaml.parse(text, _FAST_LOADER), source)
    except (yaml.YAMLError, UnicodeError):  # The two parsers differ a little, and Python's decides what is valid.
        _require_within_limits(yaml.parse(text, yaml.SafeLoader), source)
    return yaml.compose(text, yaml.SafeLoader)


def _require_within_limits(events: Iterable[Any], source: str) -> None:
    """Measure a document as if its aliases were written out. A few lines of them can stand for billions of values."""
    values = 0
    characters = 0
    aliased = 0
    anchors: dict[str | None, tuple[int, int, int]] = {}  # The values, characters and levels that each stands for.
    opened: list[tuple[str | None, int, int]] = []  # Each open collection's anchor, and the two counts before it.
    deepest = [0]  # The deepest level so far, in the document and in each open collection.
    for event in events:
        if isinstance(event, yaml.ScalarEvent):
            values += 1
            characters += len(event.value)
            if event.anchor:
                anchors[event.anchor] = (1, len(event.value), 0)
            continue
        if isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = (0, 0, MAX_NESTING)  # An alias inside its own anchor never ends.
            opened.append((event.anchor, values, characters))
            deepest.append(len(opened))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before = opened.pop()
            depth = deepest.pop()
            deepest[-1] = max(deepest[-1], depth)
            anchors[anchor] = (values - values_before, characters - characters_before, depth - len(opened))
        elif isinstance(event, yaml.AliasEvent):
            more_values, more_characters, levels = anchors.get(event.anchor, (1, 0, 0))
            values += more_values
            aliased += more_values
            characters += more_characters
            deepest[-1] = max(deepest[-1], len(opened) + levels)
        if deepest[-1] > MAX_NESTING:
            raise ConfigError(f"{source}, line {event.start_mark.line + 1}: {TOO_DEEP}")
        if aliased > _MAX_ALIASED_VALUES or characters > MAX_YAML_CHARACTERS:
            raise ConfigError(
                f"{source}, line {event.start_mark.line + 1}: aliases expand to more than {_MAX_ALIASED_VALUES:,} "
                f"values or {MAX_YAML_CHARACTERS:,} characters, which is the limit"
            )


def _parse(text: str, source: str) -> Any:
    try:
        node = compose_yaml(text, source)
        return None if node is None else _from_node(node, source, "")
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{source}{line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{source}: not valid YAML: {error}") from None


def _from_node(node: yaml.Node, source: str, prefix: str) -> Any:
    """Turn a YAML node into lists, trees and strings, and expand its dotted keys."""
    if isinstance(node, yaml.SequenceNode):
        return [_from_node(item, source, prefix) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        tree: Tree = {}
        seen: set[str] = set()
        for key_node, value in node.value:
            key = str(key_node.value)
            place = f"{source}, line {key_node.start_mark.line + 1}"
            if key in seen:
                raise ConfigError(f"{place}: {prefix}{key} is set twice")
            seen.add(key)
            _insert(tree, key, _from_node(value, source, f"{prefix}{key}."), place, prefix)
        return tree
    return None if node.tag == _NULL_TAG else node.value


def _insert(tree: Tree, dotted_key: str, value: Any, place: str, prefix: str = "") -> None:
    """Set a dotted key in a tree, and refuse one that is already set. `place` and `prefix` go into that error."""
    if (prefix + dotted_key).count(".") >= MAX_NESTING:
        raise ConfigError(f"{place}: {TOO_DEEP}")
    key, dot, rest = dotted_key.partition(".")
    if dot:
        value = {rest: value}
    if key in tree and not (isinstance(tree[key], dict) and isinstance(value, dict)):
        raise ConfigError(f"{place}: {prefix}{key} is set twice")
    if not isinstance(value, dict):
        tree[key] = value
        return
    section = tree.setdefault(key, {})
    for inner_key, inner_value in value.items():
        _insert(section, inner_key, inner_value, place, f"{prefix}{key}.")
