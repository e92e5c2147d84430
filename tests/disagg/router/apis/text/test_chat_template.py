"""What a chat template makes of messages, and which tokenizer is loaded."""

import shutil

import pytest

from tests.engine_double import double_stack
from tests.scripted_model import QUESTION, WEATHER, call_text

ONLY_KNOWN_ROLES = """{% for m in messages %}
{%- if m.role in ['user', 'assistant'] or (m.role == 'system' and loop.first) %}{{ m.role }}: {{ m.content | trim }};
{%- endif %}{% endfor %}"""


def with_template(tiny, tmp_path, template):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(template)
    return double_stack(folder, [])


def prompt_or_refusal(stack, messages, **options):
    reply = stack.post("/tokenize", messages=messages, **options)
    if not reply.ok:
        assert reply.status_code == 400
        return reply.json()["error"]["message"]
    return stack.post("/detokenize", tokens=reply.json()["tokens"]).json()["prompt"]


def render(stack, *roles):
    return prompt_or_refusal(stack, [{"role": role, "content": " Hi "} for role in roles])


def test_a_developer_message_is_read_as_system_unless_the_template_knows_the_role(tiny, tmp_path):
    with with_template(tiny, tmp_path / "old", ONLY_KNOWN_ROLES) as stack:
        assert render(stack, "developer", "user") == "system: Hi;user: Hi;"
    with with_template(tiny, tmp_path / "new", ONLY_KNOWN_ROLES.replace("'user'", "'user', 'developer'")) as stack:
        assert render(stack, "developer", "user") == "developer: Hi;user: Hi;"


def test_a_message_that_the_template_would_drop_is_refused_by_its_place_and_role(tiny, tmp_path):
    with with_template(tiny, tmp_path, ONLY_KNOWN_ROLES) as stack:
        assert "leave out messages.3, whose role is 'critic'" in render(stack, "system", "user", "system", "critic")


EVERY_ROLE = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}assistant:"
UNFIT_FOR_A_LATER_SYSTEM_MESSAGE = {
    "drops it": "{% set messages = messages[:1] + messages[1:] | rejectattr('role', 'eq', 'system') | list %}"
    + EVERY_ROLE,
    "refuses it": "{{ raise_exception('No') if 'system' in messages[1:] | map(attribute='role') }}" + EVERY_ROLE,
    "moves it first": "{% set first = messages | selectattr('role', 'eq', 'system') | list %}"
    "{% set messages = first + messages | rejectattr('role', 'eq', 'system') | list %}" + EVERY_ROLE,
    "puts it in the answer": "{% set last = messages[-1].content if messages[-1].role == 'system' else '' %}"
    "{% set messages = messages[:-1] if last else messages %}" + EVERY_ROLE + "{{ last }}",
}


def render_with_later_instructions(stack):
    roles = ["system", "developer", "user", "system", "assistant", "developer", "user", "assistant", "tool", "system"]
    return prompt_or_refusal(stack, [{"role": role, "content": str(index)} for index, role in enumerate(roles)])


def test_a_later_system_message_keeps_its_place_and_its_role_if_the_template_can_show_that(tiny, tmp_path):
    with with_template(tiny, tmp_path, EVERY_ROLE) as stack:
        assert render_with_later_instructions(stack) == (
            "system: 0;system: 1;user: 2;system: 3;assistant: 4;system: 5;user: 6;assistant: 7;tool: 8;system: 9;"
            "assistant:"
        )


@pytest.mark.parametrize("fault", UNFIT_FOR_A_LATER_SYSTEM_MESSAGE)
def test_otherwise_it_joins_the_turn_beside_it(tiny, tmp_path, fault):
    with with_template(tiny, tmp_path, UNFIT_FOR_A_LATER_SYSTEM_MESSAGE[fault]) as stack:
        assert render_with_later_instructions(stack) == (
            "system: 0\n\n1;user: 2\n\n3;assistant: 4;user: 5\n\n6;assistant: 7;tool: 8\n\n9;assistant:"
        )


def alternating(turns):
    """A template that refuses a chat unless the user has every other one of these turns."""
    check = "{{ raise_exception('Roles must alternate') if (m.role == 'user') != loop.index is odd }}"
    return f"{{% for m in {turns} %}}{check}{{% endfor %}}{EVERY_ROLE}"


def test_it_also_joins_if_the_template_would_count_it_as_an_answer(tiny, tmp_path):
    with with_template(tiny, tmp_path, alternating("messages[(messages[0].role == 'system') | int :]")) as stack:
        prompt = render(stack, "system", "user", "system", "assistant", "user")
    assert prompt == "system:  Hi ;user:  Hi \n\n Hi ;assistant:  Hi ;user:  Hi ;assistant:"


def test_the_system_message_begins_the_first_question_if_the_template_has_no_such_role(tiny, tmp_path):
    with with_template(tiny, tmp_path, alternating("messages")) as stack:
        system = {"role": "system", "content": "Be brief."}
        assert prompt_or_refusal(stack, [system, *QUESTION]) == "user: Be brief.\n\nRain?;assistant:"
        assert prompt_or_refusal(stack, [system]) == "user: Be brief.;assistant:"
        first_turn, _ = render_tool_loop(stack).split(";assistant: ")
    assert first_turn.startswith("user: Be brief.") and "Looks outside." in first_turn and first_turn.endswith("Rain?")


def test_an_effort_that_the_template_refuses_becomes_the_nearest_that_it_takes(tiny, tmp_path):
    template = "{{ raise_exception('Bad effort') if reasoning_effort not in ['low', 'medium', 'xhigh'] }}"
    with with_template(tiny, tmp_path, template + "{{ reasoning_effort }} {{ messages[0].content }}") as stack:
        for asked, taken in dict(minimal="low", medium="medium", high="xhigh", max="xhigh").items():
            assert prompt_or_refusal(stack, QUESTION, reasoning_effort=asked) == f"{taken} Rain?"
        assert "Bad effort" in prompt_or_refusal(stack, QUESTION, reasoning_effort="none")


def render_tool_loop(stack):
    """A prompt with two calls and their results."""
    calls = [{"id": id, "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}} for id in "ab"]
    results = [{"role": "tool", "tool_call_id": id, "content": f"result {id}"} for id in "ab"]
    messages = [{"role": "system", "content": "Be brief."}, *QUESTION, {"role": "assistant", "tool_calls": calls}]
    return prompt_or_refusal(stack, messages + results, tools=[WEATHER])


@pytest.mark.parametrize("check", ["", "{{ raise_exception('No') if 'tool' in messages | map(attribute='role') }}"])
def test_a_template_that_knows_nothing_of_tools_gets_them_as_text(tiny, tmp_path, check):
    with with_template(tiny, tmp_path, check + ONLY_KNOWN_ROLES) as stack:
        system, _, rest = render_tool_loop(stack).partition(";user: Rain?;")
    assert system.startswith("system: Be brief.") and "Looks outside." in system and "<tool_call>" in system
    results = "<tool_response>\nresult a\n</tool_response>\n<tool_response>\nresult b\n</tool_response>"
    assert rest == f"assistant: {call_text('Oslo')}\n{call_text('Oslo')};user: {results};"


def test_a_template_that_wants_ids_of_nine_and_forgets_the_system_message_after_a_result(tiny, tmp_path):
    template = """{% for m in messages if m.role != 'system' %}
    {%- if loop.last and m.role == 'user' %}{{ messages[0].content }} {% endif %}{{ m.content }}
    {%- for call in m.tool_calls or [] %}[TOOL_CALLS]{{ call.function.name ~ call.id }}{% endfor %}
    {%- if m.role == 'tool' %} of {{ m.tool_call_id }}{% endif %};{% endfor %}{{ tools[0].function.name }}"""
    with with_template(tiny, tmp_path, template) as stack:
        calls = "[TOOL_CALLS]weather00000000a[TOOL_CALLS]weather00000000b"
        assert (
            render_tool_loop(stack) == f"Be brief.\n\nRain?;{calls};result a of 00000000a;result b of 00000000b;weather"
        )


def test_malformed_arguments_reach_a_template_that_takes_only_objects(tiny, tmp_path):
    template = """{% for m in messages %}{{ m.content }}{% for call in m.tool_calls or [] %}{{ call.function.name }}
    {%- for key, value in call.function.arguments | items %} {{ key }}={{ value }}{% endfor %}
    {%- endfor %};{% endfor %}"""
    answer = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": '{"city": "Os'}}]}
    with with_template(tiny, tmp_path, template) as stack:
        assert prompt_or_refusal(stack, [*QUESTION, answer]) == 'Rain?;weather invalid_json={"city": "Os;'


def test_tools_are_refused_if_the_template_has_a_syntax_that_is_not_known(tiny, tmp_path):
    with with_template(tiny, tmp_path, "{{ tools }}" + ONLY_KNOWN_ROLES) as stack:
        assert "--tool-call-parser" in render_tool_loop(stack)


def test_tekken_json_does_not_select_mistral_commons_tokenizer(tiny, tmp_path, monkeypatch):
    """transformers is told that mistral-common is installed. Its tokenizer would then have no `backend_tokenizer`."""
    from transformers.integrations.mistral import tokenizer as mistral
    from transformers.models.auto import tokenization_auto

    class MistralCommonBackend:
        @classmethod
        def from_pretrained(cls, *_, **__):
            return cls()

    def class_from_name(name, real=tokenization_auto.tokenizer_class_from_name):
        return MistralCommonBackend if name == "MistralCommonBackend" else real(name)

    for module in (mistral, tokenization_auto):
        monkeypatch.setattr(module, "is_mistral_common_available", lambda: True)
    monkeypatch.setattr(tokenization_auto, "tokenizer_class_from_name", class_from_name)
    monkeypatch.setitem(tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    folder = shutil.copytree(tiny("mistral"), tmp_path / "model")
    (folder / "tekken.json").write_text('{"config": {"pattern": "."}}')
    with double_stack(folder, []) as stack:
        assert stack.post("/tokenize", prompt="Hi").json()["count"] == 2
