"""The chat formats of DeepSeek-V3.2 and V4, which their checkpoints do not have as templates."""

import json
import shutil
from contextlib import contextmanager

import pytest

from tests.local_stack import events
from tests.scripted_model import QUESTION, WEATHER, scripted_model

CHAT = "/v1/chat/completions"
BEGIN, END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
ENCODER = '''
raise SystemExit("it must not run")
TOOLS_SYSTEM_TEMPLATE = """V3.2 has <{dsml_token}> for:
{tool_schemas}"""
TOOLS_TEMPLATE = "V4 thinks in {thinking_start_token}{thinking_end_token} of: {tool_schemas}"
REASONING_EFFORT_PROMPTS: dict = {"low": "", "high": ("Hard" ". "), "max": "Hardest — %}. "}
'''
SCHEMA = json.dumps(WEATHER["function"])
ARGUMENTS = [{"city": "123", "days": [1, "é"], "items": True}, {}]


def dsml(block):
    return (
        f'\n\n<｜DSML｜{block}>\n<｜DSML｜invoke name="weather">\n'
        '<｜DSML｜parameter name="city" string="true">123</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="days" string="false">[1, "é"]</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="items" string="false">true</｜DSML｜parameter>\n'
        f'</｜DSML｜invoke>\n<｜DSML｜invoke name="weather">\n\n</｜DSML｜invoke>\n</｜DSML｜{block}>'
    )


@contextmanager
def deepseek(checkpoint, folder, release, encoder):
    checkpoint = shutil.copytree(checkpoint, folder / "checkpoint", ignore=shutil.ignore_patterns("*.jinja"))
    if encoder:
        (checkpoint / "encoding").mkdir()
        (checkpoint / "encoding" / f"encoding_{release}.py").write_text(encoder)
    with scripted_model(checkpoint, folder, None, ["｜DSML｜"]) as stack:
        yield stack


@pytest.fixture(scope="module")
def v32(tiny, tmp_path_factory):
    with deepseek(tiny("deepseek-v3.2"), tmp_path_factory.mktemp("v32"), "dsv32", ENCODER) as stack:
        yield stack


@pytest.fixture(scope="module")
def v4(tiny, tmp_path_factory):
    with deepseek(tiny("deepseek-v4"), tmp_path_factory.mktemp("v4"), "dsv4", ENCODER) as stack:
        yield stack


def answer(stack, text, messages, **options):
    stack.writes(text)
    reply = stack.post(CHAT, messages=messages, **options)
    assert reply.ok, reply.text
    return reply.json()["choices"][0]["message"]


def tool_loop(stack, block):
    """The prompts after the calls' results, which come in the wrong order, and after a further question."""
    options = dict(tools=[WEATHER], reasoning_effort="low")
    messages = [{"role": "developer", "content": "Be brief."}, *QUESTION]
    calling = answer(stack, f"Hm.</think>Wait.{dsml(block)}", messages, **options)
    assert (calling["reasoning"], calling["content"]) == ("Hm.", "Wait.")
    assert [json.loads(call["function"]["arguments"]) for call in calling["tool_calls"]] == ARGUMENTS
    first, second = (call["id"] for call in calling["tool_calls"])
    results = [{"role": "tool", "tool_call_id": id, "content": text} for id, text in [(second, "b"), (first, "a")]]
    messages += [calling, *results]
    messages += [answer(stack, "So.</think>Yes.", messages, **options), *QUESTION]
    after_results = stack.prompt()
    answer(stack, "", messages, **options)
    return after_results, stack.prompt()


def test_a_tool_loop_with_v32_drops_reasoning_at_the_next_question(v32):
    start = f"{BEGIN}Be brief.\n\nV3.2 has <｜DSML｜> for:\n{SCHEMA}<｜User｜>Rain?<｜Assistant｜>"
    calls = f"Wait.{dsml('function_calls')}{END}"
    results = "\n\n<function_results>\n<result>a</result>\n<result>b</result>\n</function_results>\n\n"
    assert tool_loop(v32, "function_calls") == (
        f"{start}<think>Hm.</think>{calls}{results}<think>",
        f"{start}</think>{calls}{results}</think>Yes.{END}<｜User｜>Rain?<｜Assistant｜><think>",
    )


def test_a_tool_loop_with_v4_keeps_all_reasoning(v4):
    after_results = (
        f"{BEGIN}Be brief.\n\nV4 thinks in <think></think> of: {SCHEMA}<｜User｜>Rain?<｜Assistant｜><think>Hm.</think>"
        f"Wait.{dsml('tool_calls')}{END}<｜User｜><tool_result>a</tool_result>\n\n<tool_result>b</tool_result>"
        "<｜Assistant｜><think>"
    )
    after_question = f"{after_results}So.</think>Yes.{END}<｜User｜>Rain?<｜Assistant｜><think>"
    assert tool_loop(v4, "tool_calls") == (after_results, after_question)


@pytest.mark.parametrize("model", ["v32", "v4"])
def test_a_plain_chat_reasons_as_it_is_asked_to(request, model):
    stack = request.getfixturevalue(model)
    messages = [*QUESTION, {"role": "assistant", "reasoning": "Hm.", "content": "Yes."}, *QUESTION]
    start = f"{BEGIN}<｜User｜>Rain?<｜Assistant｜></think>Yes.{END}<｜User｜>Rain?<｜Assistant｜>"
    assert answer(stack, "No.", messages, reasoning_effort="none") == {"role": "assistant", "content": "No."}
    assert stack.prompt() == f"{start}</think>"
    low = dict(chat_template_kwargs={"thinking": True, "reasoning_effort": "low"})
    assert answer(stack, "So.</think>No.", messages, **low)["reasoning"] == "So."
    assert stack.prompt() == f"{start}<think>"
    answer(stack, "", messages[:2], continue_final_message=True, reasoning_effort="none")
    assert stack.prompt() == f"{BEGIN}<｜User｜>Rain?<｜Assistant｜></think>Yes."


def test_v32_does_not_reason_unasked(v32):
    answer(v32, "", QUESTION)
    assert v32.prompt().endswith("</think>")


@pytest.mark.parametrize(
    ("effort", "words"), [(None, "Hard. "), ("medium", ""), ("high", "Hard. "), ("xhigh", "Hardest — %}. ")]
)
def test_v4_is_told_its_effort_in_the_encoders_words(v4, effort, words):
    answer(v4, "", QUESTION, reasoning_effort=effort)
    assert v4.prompt() == f"{BEGIN}{words}<｜User｜>Rain?<｜Assistant｜><think>"


def test_without_an_encoder_tools_are_still_described_and_called(tiny, tmp_path):
    with deepseek(tiny("deepseek-v4"), tmp_path, "dsv4", encoder=None) as stack:
        stack.writes(f"</think>{dsml('tool_calls')}")
        *_, last = events(stack.post(CHAT, messages=QUESTION, tools=[WEATHER], reasoning_effort="max", stream=True))
        assert last["choices"][0]["finish_reason"] == "tool_calls"
        assert SCHEMA in stack.prompt() and '<｜DSML｜parameter name="parameter" string="true">' in stack.prompt()
