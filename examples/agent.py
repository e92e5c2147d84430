"""An agent with one tool. It needs `pip install openai`, and a deployment:

disagg launch ibm-granite/granite-3.1-1b-a400m-instruct --share-gpus
python examples/agent.py [URL]

If the deployment has an API key, put it in AGENT_API_KEY. SSL_CERT_FILE can name a self-signed certificate.
"""

import json
import os
import sys
from datetime import date

from openai import OpenAI

QUESTION = "On which day of the week was 1969-07-20?"
MAX_TURNS = 5
PARAMETERS = {"type": "object", "properties": {"day": {"type": "string", "format": "date"}}, "required": ["day"]}
# With `strict`, the arguments always fit the schema.
WEEKDAY = {"name": "weekday", "description": "Get a date's day of the week.", "parameters": PARAMETERS, "strict": True}


def weekday(day):
    return date.fromisoformat(day).strftime("%A")


def main(url="http://127.0.0.1:8192"):
    client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("AGENT_API_KEY", "unused"))
    model = client.models.list().data[0].id
    tools = [{"type": "function", "function": WEEKDAY}]
    messages = [{"role": "user", "content": QUESTION}]
    print(f"> {QUESTION}")
    for _ in range(MAX_TURNS):
        reply = client.chat.completions.create(model=model, messages=messages, tools=tools, temperature=0)
        message = reply.choices[0].message
        if not message.tool_calls:
            print(message.content.strip())
            return
        messages.append(message)
        for call in message.tool_calls:
            result = weekday(json.loads(call.function.arguments)["day"])
            print(f"[weekday {call.function.arguments}: {result}]")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    sys.exit(f"The model was still calling tools after {MAX_TURNS} turns.")


if __name__ == "__main__":
    main(*sys.argv[1:])
