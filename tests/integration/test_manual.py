"""The manual's links lead somewhere, its keys exist, and its page for verl's users works."""

import re

import pytest

from megatron_rl.config import load_config
from megatron_rl.config.messages import valid_keys
from tests.support.harness import ROOT, scored

EXAMPLE_PAGES = [ROOT / "examples/README.md", *ROOT.glob("examples/*/README.md")]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *EXAMPLE_PAGES])
MIGRATING = (ROOT / "docs/migrating.md").read_text()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_keys_exist(page):
    text, keys = page.read_text(), set(valid_keys())
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
    text = re.sub(r"^(\|[^|]*)\|.*", r"\1", text, flags=re.MULTILINE) if text == MIGRATING else text
    sections = "|".join(key for key in keys if "." not in key and key != "stages")
    named = set(re.findall(rf"(?<![\w./-])((?:{sections})\.\w+)(?=[`=])", text))
    assert {key for key in named if not re.search(r"\.(py|md|html|jsonl?|safetensors|zip)$", key)} <= keys


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\((docs/[\w/-]+\.md)", (ROOT / "README.md").read_text()))
    assert listed == {str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md")}


def test_the_readmes_table_starts_with_the_guides():
    first_row = (ROOT / "README.md").read_text().partition("## Manual")[2].split("|---|---|\n")[1].splitlines()[0]
    guides = {page.name for page in ROOT.glob("docs/guides/*.md")}
    assert set(re.findall(r"\(docs/guides/([\w-]+\.md)", first_row)) == guides


def test_the_recipe_for_verls_users_loads_and_their_reward_runs(tmp_path):
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", MIGRATING, re.DOTALL))
    (tmp_path / "dapo.yaml").write_text(blocks["yaml"])
    assert load_config(tmp_path / "dapo.yaml").method.normalizer == "token"
    (tmp_path / "mine.py").write_text(blocks["python"])
    row = {"data_source": "sums", "prompt": "Q", "reward_model": {"ground_truth": "7"}, "extra_info": {"bonus": 2}}
    rows = [row | {"response": response} for response in "78"]
    assert scored(tmp_path, rows, "--reward", f"{tmp_path}/mine.py:compute_score") == [3, 2]
