"""A real model that recites. Each token predicts the next one of its script, whatever came before.

Its chat template ends in the cue of the script that the last message names.
"""

import json
from itertools import pairwise

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from jaxinfer.text.tokenizer import _BYTE_OF

HELLO, THOUGHT = "Hello <b>world</b> 🦙 Q: bye!", "Pondering it. Q: so?"
CALLS = [("weather", {"city": "Zürich"}), ("clock", {})]
SCRIPTS = {
    "plain": [
        *[b"<think>", b"\nPondering", b" it.", b" Q: so?", b"</think>", b"\n\nHello", b" <b>wor"],
        *[b"ld</b> ", b"\xf0\x9f", b"\xa6\x99", b" Q", b": bye", b"!", b"</s>"],
    ],
    "calls": [
        *[b"<think>Which", b" tool?</think>", b"Looking.", b"\n<tool_", b'call>\n{"name": "wea'],
        *[b'ther", "arguments": {"ci', 'ty": "Zü'.encode(), b'rich"}}\n</tool_call>'],
        *[b'\n<tool_call>\n{"name": "clock", ', b'"arguments": {}}\n</tool_call>', b"</s>"],
    ],
    "result": [b"It is ", b"sunny.", b"</s>"],
    "fim_middle": [b"a + b", b"\n    more\n", b"  less", b"<|file_sep|>"],
    "forever": [b"la ", b"di ", b"la "],
}
TEMPLATE = """\
{%- if tools %}<|turn|>tools: {{ tools | tojson }}</s>{% endif %}
{%- for m in messages %}<|turn|>{{ m.role }}:
    {%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
    {%- for call in m.tool_calls -%}
        <tool_call>{{ call.function | tojson }}</tool_call>
    {%- endfor %}</s>
{%- endfor %}
{%- if add_generation_prompt %}<|turn|>assistant:
    {%- set cue = messages[-1].content.split("\\n")[0] %}
    {%- if enable_thinking is false %}<think></think>
    {%- elif messages[-1].role == "tool" %}<|result|>
    {%- elif cue in ["calls", "forever"] %}<|{{ cue }}|>
    {%- else %}<|plain|>{% endif %}
{%- endif %}"""
TOOLS = [
    {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "maxLength": 8}},
            "required": ["city"],
        },
    },
    {
        "name": "clock",
        "description": "The time",
        "parameters": {"type": "object", "properties": {}},
    },
]
SIZE = 320


def save_scripted(folder, scripts=SCRIPTS, context=32768):
    letter = {byte: letter for letter, byte in _BYTE_OF.items()}
    pieces = [bytes([byte]) for byte in range(256)]
    pieces += [piece for script in scripts.values() for piece in script]
    cues = [f"<|{name}|>" for name in scripts]
    others = ["<s>", "<|turn|>", "<|fim_prefix|>", "<|fim_suffix|>", "<|file_sep|>"]
    spellings = ["".join(map(letter.get, piece)) for piece in pieces] + others + cues
    ids = {spelling: id for id, spelling in enumerate(dict.fromkeys(spellings))}
    tokenizer = Tokenizer(models.BPE(ids, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>", *others, *cues])
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", ids["<s>"])]
    )

    sizes = {"vocab_size": SIZE, "hidden_size": SIZE, "intermediate_size": 32, "head_dim": 32}
    config = transformers.LlamaConfig(
        **sizes,
        num_hidden_layers=1,
        num_attention_heads=1,
        max_position_embeddings=context,
        bos_token_id=ids["<s>"],
        eos_token_id=ids["</s>"],
    )
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    model.model.layers[0].self_attn.o_proj.weight.zero_()
    model.model.layers[0].mlp.down_proj.weight.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(SIZE))
    model.lm_head.weight.zero_()[ids["</s>"]] = 0.5  # what follows a token of no script
    for cue, script in zip(cues, scripts.values(), strict=True):
        for before, after in pairwise(
            [cue, *("".join(map(letter.get, piece)) for piece in script)]
        ):
            model.lm_head.weight[ids[after], ids[before]] = 1.5
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": "{{ bos_token }}" + TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
