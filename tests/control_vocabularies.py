"""Small tokenizers of each kind, and chat templates that do to text what published ones do."""

import string

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from disagg.router.apis.text.deepseek import built_in_template
from tests import scripted_model, tiny_models

CHANNELS = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>"]
SPECIAL = ["<end>", "<turn>", "<s>", "<|user|>", "<|assistant|>", "<|system|>", "[INST]", "｜DSML｜", *CHANNELS]
SPECIAL += ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"]
NOT_FLAGGED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
NOT_FLAGGED += ["<｜User｜>", "<｜Assistant｜>", "<doc>"]
ORDINARY = ["\n\n", "   ", "<table>", "</b>", "<code>"]  # added tokens too

# It splits answers at `</think>`, cuts by a token's length, deletes, changes case, makes tags of keys and joins texts.
REWRITING = r"""{{ bos_token }}
{%- for tool in tools or [] %}{{ tool.function.name }}{{ tool.function.description | upper }}
  {%- for key, value in tool.function.parameters.items() %}<{{ key }}>{
    {{- value | tojson }}{% endfor %}
{%- endfor %}
{%- for each in documents or [] %}{{ '\u003cdoc>' }}<doc>{{ each.title | trim }}{{ each.text | trim }}{% endfor %}
{%- for m in messages %}
  {%- set content = m.content.replace("/think", "") if m.role == "system" else m.content %}
  {%- if m.role == "assistant" and not loop.last %}{% set content = content.split("</think>")[-1] %}{% endif %}
  {{- "<turn>" ~ m.role ~ m.name | default("") | lower }}
  {%- if content.startswith("<think>") %}<think>{{ content[7:] }}{% else %}{{ content | trim }}{% endif %}
  {%- for call in m.tool_calls or [] %}<tool_call>{{ call.id ~ call.function.name }}
    {%- for key, value in call.function.arguments.items() %}<parameter={{ key }}>{{ value }}{% endfor %}</tool_call>
  {%- endfor %}{{ m.tool_call_id }}{{ eos_token }}
{%- endfor %}{{ speaker }}{# "arguments" #}"""
COMPOSING = """{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}<|end|>{% endfor %}
{%- if add_generation_prompt %}<|assistant|>{% endif %}"""
WITH_CHANNELS = """{% for m in messages %}
{%- if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif -%}
<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor %}<|start|>assistant"""


def templates(folder):
    return {
        "plain": tiny_models.TEMPLATE,
        "tools": scripted_model.TEMPLATE,
        "rewriting": REWRITING,
        "composing": COMPOSING,
        "channels": WITH_CHANNELS,
        "deepseek_v32": built_in_template("deepseek_v32", folder),
        "deepseek_v4": built_in_template("deepseek_v4", folder),
    }


def _bytes():
    vocab = {token: id for id, token in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġ<", ">Ċ"])}
    tokenizer = Tokenizer(models.BPE(vocab, [("Ġ", "<"), (">", "Ċ")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    return tokenizer


def _normalizing():
    """A full-width `＜end＞` becomes `<end>` before added tokens are looked for."""
    tokenizer = _bytes()
    tokenizer.normalizer = normalizers.NFKC()
    return tokenizer


def _sentencepiece():
    """Its control tokens are also the likeliest pieces of its vocabulary."""
    others = ["▁", *string.ascii_letters, *string.punctuation, *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces = [(token, 0.0) for token in ["<unk>", *SPECIAL, *NOT_FLAGGED]] + [(token, -5.0) for token in others]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=0, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 3)])
    return tokenizer


# Each with the flags of its control tokens
VOCABULARIES = {
    "bytes": (_bytes, dict(normalized=False)),
    "stripping": (_bytes, dict(normalized=False, lstrip=True, rstrip=True)),
    "normalizing": (_normalizing, dict(normalized=True)),
    "sentencepiece": (_sentencepiece, dict(normalized=False)),
}


def save_tokenizer(folder, vocabulary, template):
    make, flags = VOCABULARIES[vocabulary]
    backend = make()
    backend.add_tokens([AddedToken(token, special=token in SPECIAL, **flags) for token in SPECIAL + NOT_FLAGGED])
    backend.add_tokens([AddedToken(token, normalized=False) for token in ORDINARY])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", bos_token="<s>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return folder
