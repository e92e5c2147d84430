"""Tokenizers in the forms that publishers ship, where transformers alone would not follow the files."""

import base64
import json
import shutil

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer, LlamaTokenizer

from disagg.router.apis.text.tokenizer_files import load_tokenizer
from tests.local_stack import local_stack
from tests.scripted_model import CITY, WEATHER

SPECIAL_TOKENS = [
    *("<unk>", "<s>", "</s>", "<pad>", "[TOOL_CALLS]", "[TOOL_CONTENT]", "[ARGS]", "[CALL_ID]"),
    *(f"[{end}{name}]" for name in ("INST", "AVAILABLE_TOOLS", "TOOL_RESULTS", "SYSTEM_PROMPT") for end in ("", "/")),
]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "wet"},
    {"role": "user", "content": "So?"},
]
TOOLS = f"[AVAILABLE_TOOLS]{json.dumps([WEATHER])}[/AVAILABLE_TOOLS]"
RESULT_WITH_ID = "</s>[TOOL_RESULTS]abcdefghi[TOOL_CONTENT]wet[/TOOL_RESULTS]"
PROMPTS = {
    "v7": '[INST]Rain?[/INST][TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "abcdefghi"}]'
    f"{RESULT_WITH_ID}{TOOLS}",
    "v11": f'[INST]Rain?[/INST][TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]{{"city": "Oslo"}}{RESULT_WITH_ID}{TOOLS}',
    "v13": f'{TOOLS}[INST]Rain?[/INST][TOOL_CALLS]weather[ARGS]{{"city": "Oslo"}}</s>[TOOL_RESULTS]wet[/TOOL_RESULTS]',
}


def write_tekken(folder, version="v13", pattern=r"\s+|\S+"):
    """Every byte, and one longer token."""
    pieces = [*(bytes([byte]) for byte in range(256)), b"ab"]
    tekken = {
        "config": dict(pattern=pattern, version=version, default_num_special_tokens=len(SPECIAL_TOKENS)),
        "special_tokens": [
            dict(rank=rank, token_str=text, is_control=True) for rank, text in enumerate(SPECIAL_TOKENS)
        ],
        "vocab": [dict(rank=rank, token_bytes=base64.b64encode(piece).decode()) for rank, piece in enumerate(pieces)],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))


def test_a_byte_level_vocabulary_keeps_its_spaces_under_a_sentencepiece_class(tiny, monkeypatch):
    folder, text = tiny("llama"), "a b  c\n"
    as_older_transformers = LlamaTokenizer.from_pretrained(folder)
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda *_, **__: as_older_transformers)
    expected = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    assert load_tokenizer(folder, False).encode(text) == expected != as_older_transformers.encode(text)


@pytest.mark.parametrize("version", PROMPTS)
def test_a_tekken_file_alone_gives_its_versions_chat_format(tmp_path, version):
    write_tekken(tmp_path, version)
    call = CALL | {"function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    chat = [each | {"content": "", "tool_calls": [call]} if "tool_calls" in each else each for each in CHAT]
    prompt = load_tokenizer(tmp_path, False).apply_chat_template(chat, tools=[WEATHER], tokenize=False)
    assert prompt == f"<s>[SYSTEM_PROMPT]Be brief.[/SYSTEM_PROMPT]{PROMPTS[version]}[INST]So?[/INST]"


def test_tekkens_pattern_wins_over_a_converted_copys(tmp_path):
    write_tekken(tmp_path)
    converted = load_tokenizer(tmp_path, False)
    assert converted.tokenize("ab") == ["ab"]
    converted.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    write_tekken(tmp_path, pattern=".")
    assert load_tokenizer(tmp_path, False).tokenize("ab") == ["a", "b"]


def test_a_checkpoint_with_only_tekken_serves_chats_and_constrained_calls(tiny, tmp_path):
    checkpoint = tiny("llama", vocab_size=280, eos_token_id=SPECIAL_TOKENS.index("</s>"))
    folder = shutil.copytree(checkpoint, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*", "*.jinja"))
    write_tekken(folder)
    schema = CITY | {"properties": {"city": {"enum": ["Oslo"]}}, "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]
    with local_stack(folder, {"colocated-0": {}}) as stack:
        options = dict(tools=tools, tool_choice="required", parallel_tool_calls=False, temperature=0)
        reply = stack.post("/v1/chat/completions", messages=CHAT, **options).json()
        [call] = reply["choices"][0]["message"]["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}
        assert stack.post("/tokenize", prompt="ab").json()["tokens"][0] == SPECIAL_TOKENS.index("<s>")


def test_a_model_type_that_transformers_does_not_know(tiny, tmp_path):
    """Kimi-K2's config.json, beside a tokenizer.json."""
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    rope = dict(type="yarn", factor=32.0, original_max_position_embeddings=4096)
    config = dict(model_type="kimi_k2", max_position_embeddings=131072, rope_theta=5e4, rope_scaling=rope)
    (folder / "config.json").write_text(json.dumps(config))
    assert load_tokenizer(folder, False).encode("a b") == load_tokenizer(tiny("llama"), False).encode("a b")


@pytest.mark.parametrize("trust_remote_code", [False, True])
def test_a_tokenizer_json_stands_in_for_a_tokenizer_in_python(tiny, tmp_path, trust_remote_code):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    own_class = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["tokenization_own.Own", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(own_class))
    (folder / "tokenization_own.py").write_text("raise SystemExit")
    expected = Tokenizer.from_file(str(folder / "tokenizer.json")).encode("a b").ids
    assert load_tokenizer(folder, trust_remote_code).encode("a b") == expected
