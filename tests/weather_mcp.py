"""An MCP server on stdin and stdout, with one tool for a coding agent to find."""

import json
import sys

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {
    "name": "forecast",
    "description": "Tells the weather.",
    "inputSchema": CITY,
    "annotations": {"readOnlyHint": True},
}


def result_of(method, params):
    if method == "initialize":
        about = {"name": "sky", "version": "1"}
        return {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": about}
    if method == "tools/call":
        return {"content": [{"type": "text", "text": f"Sleet in {params['arguments']['city']}"}]}
    return {"tools": [TOOL]} if method == "tools/list" else {}


for line in sys.stdin:
    message = json.loads(line)
    if "id" in message:
        result = result_of(message["method"], message.get("params"))
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)
