"""Tiny models whose tokenizers can spell any text, some of which always give one reply."""

import json

import torch
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from moe.scratch import write_random_model

END, START, END_OF_TURN = "<|document|>", "<|turn|>", "<|over|>"
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content | trim }}<|over|>;{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:OPENING{% endif %}"
)


def template(opening=""):
    return TEMPLATE.replace("OPENING", opening)


def byte_level(merges=()):
    """As GPT-2's and Qwen's."""
    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, list(merges)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def sentence_piece():
    """As Llama 2's. It puts a space before a text, and falls back on bytes."""
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "7", "▁7"]
    backend = Tokenizer(
        models.BPE({name: number for number, name in enumerate(names)}, [("▁", "7")], byte_fallback=True)
    )
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    return backend


def write_tokenizer(folder, backend=None, special=(), plain=(), **settings):
    """Writes all of a model but its weights. Returns the tokenizer as the tokenizers library has it."""
    backend = backend or byte_level()
    backend.add_special_tokens([END, START, END_OF_TURN, *special])
    backend.add_tokens([AddedToken(text, normalized=False) for text in plain])
    settings = {"eos_token": END_OF_TURN, "chat_template": template()} | settings
    shape = {"vocab_size": 300, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    shape |= {"num_attention_heads": 1, "max_position_embeddings": 512, "rms_norm_eps": 1e-5}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **shape}
    folder.mkdir(exist_ok=True)
    if not (folder / "config.json").exists():
        (folder / "config.json").write_text(json.dumps(config))
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return backend


def write_reciting_model(folder, recital, special=(), **settings):
    """After each token of `recital`, the model writes the next. Returns its tokenizer."""
    write_random_model(folder, num_hidden_layers=1, vocab_size=300, eos_token_id=None)
    plain = [text for text in recital if len(text) > 1 and text not in (END, START, END_OF_TURN, *special)]
    backend = write_tokenizer(folder, special=special, plain=plain, **settings)
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
            weight.zero_()
    ids = [backend.encode(text).ids[0] for text in recital]
    embeddings = weights["model.embed_tokens.weight"][ids[:-1]]
    weights["lm_head.weight"][ids[1:]] = 5 * torch.nn.functional.normalize(embeddings)
    save_file(weights, folder / "model.safetensors")
    return backend
