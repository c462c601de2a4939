"""Writes the tables of docs/configuration.md from the config's JSON Schema."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_rl.config.json_schema import json_schema

PAGE = Path(__file__).parent.parent / "docs/configuration.md"
MARK = "<!-- scripts/configuration_page.py writes the rest from megatron_rl/config. -->\n"
_SCHEMA = json_schema()

type Schema = dict[str, Any]


def page() -> str:
    """The whole page: its present introduction, and fresh tables."""
    introduction = PAGE.read_text("utf-8").partition(MARK)[0]
    return introduction + MARK + "".join(f"{line}\n" for line in _tables(_SCHEMA["properties"], ""))


def _tables(keys: dict[str, Schema], prefix: str) -> Iterator[str]:
    """The lines of a heading and a table for each section among `keys`, and for the sections inside it."""
    for name, key in keys.items():
        if not (section := _section(key)):
            continue
        own = section["properties"]
        if name == "stages":  # A stage takes every section, and those have their own tables.
            own = {inner: each for inner, each in own.items() if not _section(each)}
        if name == "eval":
            shared = _section(keys["train"])["properties"]
            own = {inner: each for inner, each in own.items() if inner not in shared}
        about = re.sub(r"docs/((\w+)\.md[\w#-]*)", r"[\2](\1)", " ".join(section["description"].split()))
        yield from ["", f"{'###' if prefix else '##'} {prefix}{name}", "", about, ""]
        yield from ["| Key | Default | Meaning | Choices |", "|---|---|---|---|"]
        for inner, each in own.items():
            if "description" in each:
                yield f"| `{prefix}{name}.{inner}` | {_default(each)} | {each['description']} | {_choices(each)} |"
        yield from _tables(own, f"{prefix}{name}.")


def _forms(key: Schema) -> Iterator[Schema]:
    """Each schema that a key's value, or an item of that value, may match."""
    if "$ref" in key:
        key = _SCHEMA["$defs"][key["$ref"].rpartition("/")[2]]
    yield key
    for alternative in key.get("anyOf", []):
        yield from _forms(alternative)
    if key.get("items"):
        yield from _forms(key["items"])


def _section(key: Schema) -> Schema:
    """The schema of the section that a key holds. It is empty for a plain value."""
    return next((form for form in _forms(key) if "properties" in form), {})


def _default(key: Schema) -> str:
    if (value := key.get("default")) in (None, [], {}):
        return ""
    if isinstance(value, list) and isinstance(value[0], str):
        return "all"
    if isinstance(value, str):
        return f"`{value}`"
    text = f"{value:g}" if isinstance(value, float) else json.dumps(value)
    return f"`{text.replace('e-0', 'e-')}`"


def _choices(key: Schema) -> str:
    forms = list(_forms(key))
    words = [f"`{word}`" for word in dict.fromkeys(word for form in forms for word in form.get("enum", []))]
    if any(form.get("pattern", "").startswith(".:") for form in forms):
        words.append("[your own](extending.md)")
    return ", ".join(words)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
