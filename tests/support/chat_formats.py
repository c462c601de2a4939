"""Small chat templates with the traits of published models' templates, and the tokens that go with each."""

from tests.support.spelling import END

_THINK = ["<think>", "</think>"]
ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = "<|channel|>final<|message|>"
NEXT_MESSAGE = "<|end|><|start|>assistant"

HARMONY = {
    "special": ["<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|return|>"],
    "eos_token": "<|return|>",
    "chat_template": (
        "<|start|>system<|message|>{{ strftime_now('%Y') | length }} {{ reasoning_effort | default('medium') }}<|end|>"
        "{% for m in messages %}<|start|>{{ m.role }}"
        "{% if m.role != 'assistant' %}<|message|>{{ m.content }}<|end|>{% else %}"
        "{% if loop.last and m.thinking %}" + ANALYSIS + "{{ m.thinking }}" + NEXT_MESSAGE + "{% endif %}"
        "" + FINAL + "{{ m.content }}{{ '<|return|>' if loop.last else '<|end|>' }}{% endif %}"
        "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
    ),
}
"""As gpt-oss. The last turn ends with another token than the earlier ones do."""

GEMMA = {
    "special": ["<bos>", "<start_of_turn>", "<end_of_turn>"],
    "bos_token": "<bos>",
    "eos_token": END,
    "add_bos_token": True,
    "chat_template": (
        "{{ bos_token }}{% for m in messages %}{{ raise_exception('no system turns') if m.role == 'system' }}"
        "<start_of_turn>{{ m.role | replace('assistant', 'model') }}\n{{ m.content | trim }}<end_of_turn>\n{% endfor %}"
        "{{ '<start_of_turn>model\n' if add_generation_prompt }}"
    ),
}
"""As Gemma 2. It refuses a system message, and its end of turn is not its end token."""

GLM_STOPS = ["<|user|>", "<|observation|>"]


def glm(opens_thinking=False):
    """As GLM-4.5, or as GLM-4.7 if it opens the thinking. Only the next role's token ends a turn."""
    line = "" if opens_thinking else "\n"
    return {
        "special": [*GLM_STOPS, "<|assistant|>"],
        "plain": _THINK,
        "eos_token": END,
        "chat_template": (
            "{% for m in messages %}<|{{ m.role | replace('tool', 'observation') }}|>LINE"
            "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>LINE{% endif %}{{ m.content }}"
            "{% endfor %}{% if add_generation_prompt %}<|assistant|>OPENING{% endif %}"
        )
        .replace("LINE", line)
        .replace("OPENING", "<think>" if opens_thinking else ""),
    }


SPACED = {
    "eos_token": END,
    "chat_template": (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token if m.role == 'assistant' else ' / ' }}"
        "{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    ),
}
"""As DeepSeek-V2 and Mixtral. A space comes before a reply, and is not in the generation prompt."""
