"""Loading tokenizers that have no tokenizer.json, or that come with a multimodal model."""

import io
import json
import shutil
from importlib.util import find_spec

import pytest
from transformers import dynamic_module_utils

from megatron_rl.data.tokenizer import Tokenizer
from moe import tokenizer_files
from moe.errors import ModelError
from moe.opening import open_model
from tests.support import spelling
from tests.support.spelling import END, END_OF_TURN, START, template
from tests.unit.data.test_tokenizer import ASKED, chat, trained

SPECIAL = {END: 256, START: 257, END_OF_TURN: 258}
CODE = '''
"""As Kimi's and Moonlight's: slow, written for transformers 4, and always reading special tokens."""
import re
from transformers.models.gpt2.tokenization_gpt2 import bytes_to_unicode
from transformers.tokenization_utils import PreTrainedTokenizer

class Bytes(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model"}
    vocab_size = 259

    def __init__(self, vocab_file, added_tokens_decoder, **options):
        self.names = [bytes_to_unicode()[byte] for byte in range(256)] + [*map(str, added_tokens_decoder.values())]
        super().__init__(added_tokens_decoder=added_tokens_decoder, **options)

    def get_vocab(self):
        return {name: number for number, name in enumerate(self.names)}

    def _tokenize(self, text):
        tokens = []
        for part in re.split(r"(<\\|\\w+\\|>)", text):
            tokens += [part] if part in self.names[256:] else [self.names[byte] for byte in part.encode()]
        return tokens

    def _convert_token_to_id(self, token):
        return self.names.index(token)

    def _convert_id_to_token(self, number):
        return self.names[number]

    def convert_tokens_to_string(self, tokens):
        return bytes(map(self.names.index, "".join(tokens))).decode(errors="replace")

    def encode(self, text, **options):
        raise AssertionError("Kimi's logs a warning here")

    def apply_chat_template(self, chat, add_generation_prompt=True, **options):
        return super().apply_chat_template(chat, add_generation_prompt=add_generation_prompt, **options)
'''


def update(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.fixture
def folder(tmp_path):
    """A model without a vocabulary."""
    spelling.write_tokenizer(tmp_path / "model", eos_token=END)
    (tmp_path / "model/tokenizer.json").unlink()
    return tmp_path / "model"


@pytest.fixture
def with_code(folder, tiny_model, tmp_path, monkeypatch):
    """A model whose tokenizer is code, and whose config's code must never run."""
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(tokenizer_files, "find_spec", lambda name: True)  # Ours does without tiktoken.
    shutil.copy(tiny_model("deepseek_v3") / "config.json", folder)
    update(folder / "config.json", eos_token_id=256, auto_map={"AutoConfig": "configuration.Config"})
    (folder / "configuration.py").write_text("raise SystemExit('the code of the config ran')")
    (folder / "tokenization.py").write_text(CODE)
    (folder / "tiktoken.model").touch()
    added = {number: {"content": text, "special": True} for text, number in SPECIAL.items()}
    code = {"AutoTokenizer": ["tokenization.Bytes", None]}
    update(folder / "tokenizer_config.json", tokenizer_class="Bytes", auto_map=code, added_tokens_decoder=added)
    return folder


@pytest.mark.parametrize("model_type", ["deepseek_v3", "kimi_k2"])
def test_a_slow_tokenizer_does_all_that_a_fast_one_does(with_code, model_type, caplog):
    update(with_code / "config.json", model_type=model_type)
    tokenizer = Tokenizer(open_model(with_code), True, True)
    [prompt] = tokenizer.encode([chat("Q")])
    assert prompt.tolist() == [257, *b"user:Q", 258, *b";", 257, *b"assistant:"]
    assert (tokenizer.decode_all(prompt), tokenizer.decode(prompt)) == (ASKED, "user:Q;assistant:")
    assert tokenizer.stop_token_ids == {256, 258}
    assert trained(tokenizer, chat("Q", f"é{END_OF_TURN}")) == [[*f"é{END_OF_TURN}".encode(), 258]]
    assert tokenizer.token_bytes() == [bytes([byte]) for byte in range(256)] + [text.encode() for text in SPECIAL]
    before, inside = tokenizer.encode_span("é: 数7 </answer>", 3, 5)
    assert (bytes(before.tolist()).decode(), bytes(inside.tolist()).decode()) == ("é: ", "数7")
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("trusted", "installed", "advice"),
    [
        (False, True, "To use it, set model.trust_remote_code=true if you trust it$"),
        (True, False, "To use it, run `pip install tiktoken`$"),
        (False, False, "pip install tiktoken` and set model.trust_remote_code=true"),
    ],
)
def test_what_a_tokenizers_code_needs_is_named(with_code, monkeypatch, trusted, installed, advice):
    monkeypatch.setattr(tokenizer_files, "find_spec", lambda name: installed)
    with pytest.raises(ModelError, match=advice):
        Tokenizer(open_model(with_code), True, trusted)


@pytest.mark.parametrize("template_file", [False, True])
def test_the_export_gets_its_end_of_turn_without_running_code(with_code, tmp_path, template_file):
    (with_code / "tokenization.py").write_text("raise SystemExit('the code of the tokenizer ran')")
    if template_file:
        (with_code / "chat_template.jinja").write_text(template())
        update(with_code / "tokenizer_config.json", chat_template=None)
    exported = shutil.copytree(with_code, tmp_path / "hf")
    tokenizer_files.correct_tokenizer_files(open_model(with_code), exported)
    assert json.loads((exported / "generation_config.json").read_text()) == {"eos_token_id": [256, 258]}
    assert (exported / "tokenizer_config.json").read_text() == (with_code / "tokenizer_config.json").read_text()


def test_mistrals_own_format_is_refused(folder):
    (folder / "tekken.json").write_text("{}")
    with pytest.raises(ModelError, match=r"only in Mistral's own format, tekken\.json\. Add tokenizer\.json"):
        Tokenizer(open_model(folder), True, False)


def test_the_packages_that_read_a_sentencepiece_model_are_named(folder, monkeypatch):
    (folder / "tokenizer.model").touch()
    monkeypatch.setattr("transformers.utils.is_sentencepiece_available", lambda: False)
    with pytest.raises(ModelError, match="pip install sentencepiece protobuf"):
        Tokenizer(open_model(folder), True, False)


@pytest.mark.skipif(not find_spec("sentencepiece"), reason="needs sentencepiece")
def test_mistrals_sentencepiece_model_encodes_as_sentencepiece_does(folder, tiny_model):
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["how many apples are there", "there are as many as that"]),
        model_writer=model,
        model_type="bpe",
        vocab_size=290,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    shutil.copy(tiny_model("mistral") / "config.json", folder)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    text = "many apples\n  are 12 é"
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(text, add_bos=True)
    assert Tokenizer(open_model(folder), False, False).encode([chat(text)])[0].tolist() == expected


def test_a_multimodal_model_has_its_end_token_and_template_in_other_places(tiny_model, tmp_path):
    shutil.copy(tiny_model("qwen3_5", vision=True, eos_token_id=256) / "config.json", tmp_path)
    spelling.write_tokenizer(tmp_path, chat_template=None, processor_class="Qwen3VLProcessor")
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template()}))
    tokenizer = Tokenizer(open_model(tmp_path), True, False)
    assert (tokenizer.stop_token_ids, tokenizer.prompt_texts([chat("Q")])) == ({256, 258}, [ASKED])
