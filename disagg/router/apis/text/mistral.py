"""A chat template for Mistral's checkpoints that have only a tekken.json, such as Devstral.

It reproduces the format that the mistral-common library implements in code for that file's version.
"""

# Before version 13, the tools come before the user's last message, and calls and results carry their ids.
TEMPLATE = r"""
{%- set asked = namespace(first=0, last=0) %}
{%- for message in messages %}
    {%- if message.role == "user" %}
        {%- set asked.first = asked.first or loop.index %}
        {%- set asked.last = loop.index %}
    {%- endif %}
{%- endfor %}
{{- "<s>" }}
{%- for message in messages %}
    {%- if message.role == "system" %}
        {{- "[SYSTEM_PROMPT]" ~ message.content ~ "[/SYSTEM_PROMPT]" }}
    {%- elif message.role == "user" %}
        {%- if tools and loop.index == (asked.first if version == 13 else asked.last) %}
            {{- "[AVAILABLE_TOOLS]" ~ tools | tojson ~ "[/AVAILABLE_TOOLS]" }}
        {%- endif %}
        {{- "[INST]" ~ message.content ~ "[/INST]" }}
    {%- elif message.role == "assistant" %}
        {{- message.content.rstrip(" ") }}
        {%- for call in message.tool_calls or [] %}
            CALL
        {%- endfor %}
        {{- "</s>" }}
    {%- elif message.role == "tool" %}
        {{- "[TOOL_RESULTS]" ~ (message.tool_call_id ~ "[TOOL_CONTENT]" if version < 13) ~ message.content }}
        {{- "[/TOOL_RESULTS]" }}
    {%- endif %}
{%- endfor %}
"""
# The tool-call syntax is auto-detected from the template's source, so each version's template contains only its own.
CALLS = {
    7: """{{- "[TOOL_CALLS][" if loop.first else ", " }}
        {{- {"name": call.function.name, "arguments": call.function.arguments, "id": call.id} | tojson }}
        {{- "]" if loop.last }}""",
    11: """{{- "[TOOL_CALLS]" ~ call.function.name ~ "[CALL_ID]" ~ call.id }}
        {{- "[ARGS]" ~ call.function.arguments | tojson }}""",
    13: """{{- "[TOOL_CALLS]" ~ call.function.name ~ "[ARGS]" ~ call.function.arguments | tojson }}""",
}


def tekken_template(version: str) -> str | None:
    """`version` is as in the file, such as "v13"."""
    for number, call in CALLS.items():
        if version == f"v{number}":
            return f"{{%- set version = {number} %}}" + TEMPLATE.replace(" CALL\n", f" {call}\n")
    return None
