"""A real router whose engine writes what a test tells it to, and a tokenizer with markers for tools and reasoning."""

import shutil
from contextlib import contextmanager

from tokenizers import AddedToken
from transformers import AutoTokenizer

from tests.engine_double import double_stack

TEMPLATE = """
{%- if tools %}<turn>tools: {{ tools | map(attribute='function.name') | join(' ') }}<end>{% endif %}
{%- if reasoning_effort %}<turn>effort: {{ reasoning_effort }}<end>{% endif %}
{%- for each in documents or [] %}<turn>document: {{ each.text }}<end>{% endfor %}
{%- for m in messages %}<turn>{{ m.role }}: {% if m.reasoning_content %}
{{- "<think>" + m.reasoning_content }}</think>{% endif %}
{{- m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<end>
{%- endfor %}
{%- if add_generation_prompt %}<turn>assistant: {% if enable_thinking is false %}<think></think>{% endif %}
{%- if opens %}<think>{% endif %}{% endif %}"""
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Looks outside.", "parameters": CITY}}
QUESTION = [{"role": "user", "content": "Rain?"}]


def call_text(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


@contextmanager
def scripted_model(checkpoint, folder, template=TEMPLATE, special_tokens=("<tool_call>",), **settings):
    """`stack.writes(text)` sets the next answers. `stack.prompt()` and `stack.params()` are of the last request."""
    folder = shutil.copytree(checkpoint, folder / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([AddedToken("<think>"), AddedToken("</think>")])
    tokenizer.add_tokens([AddedToken(token, special=True) for token in special_tokens])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    with double_stack(folder, ["colocated-0"], vocab=len(tokenizer), **settings) as stack:
        engine = stack.engines["colocated-0"]

        def writes(text, last_reason="stop"):
            engine.script, engine.last_reason = tokenizer.encode(text + "<end>"), last_reason

        stack.tokenizer = tokenizer
        stack.writes = writes
        stack.params = lambda: engine.last_request.params
        stack.prompt = lambda: tokenizer.decode(engine.last_request.prompt.token_ids.tolist())
        yield stack
