"""The real Codex and Claude Code edit a file and search for a tool, through a real router. The model is scripted.

They must be on PATH: npm install -g @openai/codex @anthropic-ai/claude-code
"""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import pytest
from llguidance import LLMatcher

from disagg.grammar import load_grammar_tokenizer
from disagg.router.apis.structured.syntax import TOOL_SYNTAXES, find_syntax
from disagg.router.apis.text.tool_prompt import write_calls
from tests.scripted_model import scripted_model

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("syntax", ["hermes", "qwen3_coder"])]

# It shows no calls, so the router writes them in the syntax that is being tested.
TEMPLATE = """{% for tool in tools or [] %}<turn>{{ tool | tojson }}<end>{% endfor %}
{%- for m in messages %}<turn>{{ m.role }}: {{ m.content }}<end>{% endfor %}
{%- if add_generation_prompt %}<turn>assistant: {% endif %}"""
MCP_SERVER = {"command": sys.executable, "args": [str(Path(__file__).parents[1] / "weather_mcp.py")]}
PATCH = '*** Begin Patch\n*** Update File: notes.txt\n@@\n-rain\n+"sun" ☀\n*** End Patch\n'
# Telemetry is off, and any other request for the outside goes to a closed port.
OFFLINE = {
    **dict.fromkeys(("DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"), "1"),
    **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), "http://127.0.0.1:1"),
    "NO_PROXY": "127.0.0.1",
}


@contextmanager
def model_that_calls(calls, syntax, checkpoint, folder, name):
    """It makes one of the calls in each turn. Afterwards, checks that the tools worked and every prefix was kept."""
    written = [[{"id": "", "function": {"name": tool, "arguments": arguments}}] for tool, arguments in calls]
    answers = [*(write_calls(call, find_syntax(TOOL_SYNTAXES, syntax, "")) for call in written), "Done."]
    turns = []
    settings = dict(max_model_len=1 << 17, tool_call_parser=syntax, served_model_name=name)
    with scripted_model(checkpoint, folder, TEMPLATE, **settings) as stack:

        def script_for(request):
            prompt = stack.tokenizer.decode(request.prompt.token_ids.tolist())
            answer = answers[min(prompt.count("<turn>assistant: ") - 1, len(calls))]
            turns.append((prompt, answer, request.params.grammar))
            return stack.tokenizer.encode(answer + "<end>")

        stack.engines["colocated-0"].script_for = script_for
        yield stack

    prompts = [prompt for prompt, _, _ in turns]
    assert len(turns) == len(answers) and "Sleet in Oslo" in prompts[-1], prompts[-1][-3000:]
    has_searched = len(calls) > 2
    assert ("Tells the weather." in prompts[0]) != has_searched and "Tells the weather." in prompts[-1]
    assert all(later.startswith(earlier) for earlier, later in pairwise(prompts))
    grammar_tokenizer = load_grammar_tokenizer(stack.folder, len(stack.tokenizer))
    for _, answer, grammar in turns:
        if grammar:
            matcher = LLMatcher(grammar_tokenizer, grammar)
            assert matcher.consume_tokens(stack.tokenizer.encode(answer)) and matcher.is_accepting(), answer


def run_agent(command, folder, **environment):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]} on PATH")
    for name in ("home", "project", "tmp"):
        (folder / name).mkdir(exist_ok=True)
    notes = folder / "project/notes.txt"
    notes.write_text("rain\n")
    environment |= OFFLINE | {"PATH": os.environ["PATH"], "HOME": str(folder / "home"), "TMPDIR": str(folder / "tmp")}
    options = dict(stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300)
    result = subprocess.run(command, cwd=notes.parent, env=environment, check=False, **options)
    assert "Done." in result.stdout and notes.read_text() == '"sun" ☀\n', result.stdout + result.stderr


# Codex chooses its tools by the model's name. For gpt-5.5 it has apply_patch and a tool search. For its default
# model, it has one custom tool that runs JavaScript, from which it calls the others.
SEARCH_IN_SCRIPT = 'text(ALL_TOOLS.filter(tool => tool.name.includes("forecast")))'
CODEX_CALLS = {
    "gpt-5.5": [
        ("apply_patch", {"input": PATCH}),
        ("tool_search", {"query": "weather forecast"}),
        ("mcp__sky__forecast", {"city": "Oslo"}),
    ],
    "gpt-6.3-astra": [
        ("exec", {"input": f"await tools.apply_patch({json.dumps(PATCH)})"}),
        ("exec", {"input": SEARCH_IN_SCRIPT}),
        ("exec", {"input": 'text(await tools.mcp__sky__forecast({city: "Oslo"}))'}),
    ],
    "tiny": [
        ("exec_command", {"cmd": f"apply_patch <<'EOF'\n{PATCH}EOF"}),
        ("mcp__sky__forecast", {"city": "Oslo"}),
    ],
}


@pytest.mark.parametrize("name", CODEX_CALLS)
def test_codex(tiny, tmp_path, syntax, name):
    with model_that_calls(CODEX_CALLS[name], syntax, tiny("llama"), tmp_path, name) as stack:
        settings = {
            "model": name,
            "model_provider": "disagg",
            "model_providers.disagg.name": "disagg",
            "model_providers.disagg.base_url": f"{stack.url}/v1",
            **{f"mcp_servers.sky.{key}": value for key, value in MCP_SERVER.items()},
            "mcp_servers.sky.required": True,
            "analytics.enabled": False,
        }
        flags = [f"--config={key}={json.dumps(value)}" for key, value in settings.items()]
        run_agent(["codex", "exec", "--skip-git-repo-check", "--sandbox=workspace-write", *flags, "Go."], tmp_path)


def test_claude_code(tiny, tmp_path, syntax):
    notes = str(tmp_path / "project/notes.txt")
    calls = [
        ("Read", {"file_path": notes}),
        ("Edit", {"file_path": notes, "old_string": "rain", "new_string": '"sun" ☀'}),
        ("ToolSearch", {"query": "select:mcp__sky__forecast"}),
        ("mcp__sky__forecast", {"city": "Oslo"}),
    ]
    with model_that_calls(calls, syntax, tiny("llama"), tmp_path, "tiny") as stack:
        servers = json.dumps({"mcpServers": {"sky": MCP_SERVER}})
        command = ["claude", "-p", "Go.", "--mcp-config", servers, "--allowedTools", "Edit,mcp__sky__forecast"]
        run_agent(command, tmp_path, ANTHROPIC_BASE_URL=stack.url, ANTHROPIC_API_KEY="any", ANTHROPIC_MODEL="tiny")
