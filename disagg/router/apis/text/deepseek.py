"""Chat templates for DeepSeek-V3.2 and V4, whose checkpoints ship a Python program (the encoder) instead of one.

The encoder is never run. Only its string constants are read, for the tool and reasoning-effort prompts, which differ
between releases. If it is missing, tools are described as for any template without tool support (see tool_prompt.py).
"""

import ast
import json
from contextlib import suppress
from pathlib import Path

from disagg.checkpoint.hub import CHAT_ENCODERS
from disagg.router.errors import Json

SHARED = r"""
{%- set is_unsaid = thinking is undefined and enable_thinking is undefined %}
{%- set is_thinking = thinks_by_default and reasoning_effort != "none" if is_unsaid else thinking or enable_thinking %}
{%- set last = namespace(question=-1) %}

{%- macro described_tools(words) %}
    {%- if tools and words %}
        {%- set schemas = tools | map(attribute="function") | map("tojson") | join("\n") %}
        {{- "\n\n" ~ words.format(
            dsml_token="｜DSML｜", thinking_start_token="<think>", thinking_end_token="</think>", tool_schemas=schemas
        ) }}
    {%- endif %}
{%- endmacro %}

{%- macro answer(message, opening) %}
    {{- message.content }}
    {%- if message.tool_calls %}
        {{- "\n\n" ~ opening }}
        {%- for call in message.tool_calls | map(attribute="function") %}
            {{- '\n<｜DSML｜invoke name="' ~ call.name ~ '">' }}
            {%- for key, value in call.arguments.items() %}
                {{- '\n<｜DSML｜parameter name="' ~ key ~ '" string="' ~ (value is string) | tojson ~ '">' }}
                {{- value if value is string else value | tojson }}</｜DSML｜parameter>
            {%- else %}
                {{- "\n" }}
            {%- endfor %}
            {{- "\n</｜DSML｜invoke>" }}
        {%- endfor %}
        {{- "\n</" ~ opening[1:] }}
    {%- endif %}
    {{- "<｜end▁of▁sentence｜>" }}
{%- endmacro %}

{%- set has_system = messages[0].role == "system" %}
{%- set system = messages[0].content if has_system else "" %}
{%- set chat = messages[1:] if has_system else messages %}
{{- "<｜begin▁of▁sentence｜>" }}
"""

# V3.2 keeps only the reasoning since the last user message. Tool results continue the assistant's turn.
V32 = r"""
{%- for message in chat %}{% if message.role == "user" %}{% set last.question = loop.index %}{% endif %}{% endfor %}
{{- system ~ described_tools(encoder.TOOLS_SYSTEM_TEMPLATE) }}
{%- for message in chat %}
    {%- set has_reasoning = is_thinking and loop.index >= last.question %}
    {%- set is_answered = add_generation_prompt or not loop.last %}
    {%- set answer_start = "<think>" if has_reasoning else "</think>" %}
    {%- if message.role == "system" %}
        {{- message.content }}
    {%- elif message.role == "user" %}
        {{- "<｜User｜>" ~ message.content ~ ("<｜Assistant｜>" ~ answer_start if is_answered) }}
    {%- elif message.role == "tool" %}
        {{- "\n\n<function_results>" if loop.first or loop.previtem.role != "tool" }}
        {{- "\n<result>" ~ message.content ~ "</result>" }}
        {%- if loop.last or loop.nextitem.role != "tool" %}
            {{- "\n</function_results>" ~ ("\n\n" ~ answer_start if is_answered) }}
        {%- endif %}
    {%- elif message.role == "assistant" %}
        {{- message.reasoning ~ "</think>" if has_reasoning }}
        {{- answer(message, "<｜DSML｜function_calls>") }}
    {%- endif %}
{%- endfor %}
"""

# In V4, tool results are part of the user's turn. Earlier reasoning is kept if there are tools.
V4 = r"""
{%- set asking = ["user", "tool"] %}
{%- for message in chat %}{% if message.role in asking %}{% set last.question = loop.index %}{% endif %}{% endfor %}
{%- if is_thinking %}
    {%- set efforts = encoder.REASONING_EFFORT_PROMPTS or {"max": encoder.REASONING_EFFORT_MAX} %}
    {{- efforts["max" if reasoning_effort == "xhigh" else (reasoning_effort or "high") | string] }}
{%- endif %}
{{- system ~ described_tools(encoder.TOOLS_TEMPLATE) }}
{%- for message in chat %}
    {%- if message.role == "system" %}
        {{- message.content }}
    {%- elif message.role in asking %}
        {{- "\n\n" if not loop.first and loop.previtem.role in asking else "<｜User｜>" }}
        {{- "<tool_result>" ~ message.content ~ "</tool_result>" if message.role == "tool" else message.content }}
    {%- elif message.role == "assistant" %}
        {%- set has_reasoning = is_thinking and (tools or drop_thinking is false or loop.index > last.question) %}
        {{- "<｜Assistant｜>" ~ ("<think>" ~ message.reasoning if has_reasoning) ~ "</think>" }}
        {{- answer(message, "<｜DSML｜tool_calls>") }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<｜Assistant｜>{{ "<think>" if is_thinking else "</think>" }}{% endif %}
"""

TEMPLATES = {"deepseek_v32": V32, "deepseek_v4": V4}  # by model_type
CONSTANTS = ("TOOLS_SYSTEM_TEMPLATE", "TOOLS_TEMPLATE", "REASONING_EFFORT_PROMPTS", "REASONING_EFFORT_MAX")


def built_in_template(model_type: str | None, folder: Path) -> str | None:
    if model_type not in TEMPLATES:
        return None
    constants = json.dumps(_read_constants(folder), ensure_ascii=False)
    thinks = json.dumps(model_type == "deepseek_v4")  # as in DeepSeek's own API
    return f"{{%- set encoder = {constants} %}}{{%- set thinks_by_default = {thinks} %}}{SHARED}{TEMPLATES[model_type]}"


def _read_constants(folder: Path) -> Json:
    constants = {}
    for path in sorted(folder.glob(CHAT_ENCODERS)):
        for statement in ast.parse(path.read_bytes(), path).body:
            match statement:
                case (
                    ast.Assign(targets=[ast.Name(name)], value=value)
                    | ast.AnnAssign(target=ast.Name(name), value=ast.expr() as value)
                ) if name in CONSTANTS:
                    with suppress(ValueError):  # skip values that are not literals
                        constants[name] = ast.literal_eval(value)
    return constants
