"""Launches a small model, streams an answer through the OpenAI API, and shows how much KV moved."""

import json
import os
import re
import subprocess
import sys
import threading

import requests

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "In two sentences, why is the sky blue?"
# One GPU is enough with --share-gpus. Port 0 takes any free port.
LAUNCH = ["launch", "--model", MODEL, "--share-gpus", "--kv-cache-memory", "1GiB", "--port", "0", "--json"]


def connect(ready):
    session = requests.Session()
    session.trust_env = False  # the key must not go to a proxy
    session.verify = ready["ssl_certfile"] or True
    if key := os.environ.get("DISAGG_API_KEY", "").partition("\n")[0].strip():  # the launch has taken it too
        session.headers["Authorization"] = f"Bearer {key}"
    return session


def ask(session, url):
    print(f"\n> {QUESTION}")
    body = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 96, "temperature": 0, "stream": True}
    with session.post(f"{url}/v1/chat/completions", json=body, stream=True, timeout=600) as reply:
        reply.raise_for_status()
        for line in reply.iter_lines(chunk_size=None):
            if line.startswith(b"data: {"):
                print(json.loads(line[6:])["choices"][0]["delta"]["content"], end="", flush=True)


def show_transfer(session, url):
    print("\n")
    for each in session.get(f"{url}/status", timeout=30).json()["instances"]:
        print(
            f"{each['name']}: computed {each['prompt_tokens_computed']} prompt tokens, "
            f"sent {each['kv_bytes_sent'] / 2**20:.2f} MiB of KV, received KV for {each['kv_tokens_received']} tokens"
        )
    print(f"\nTo keep it serving: .venv/bin/disagg launch --model {MODEL} --share-gpus\n", flush=True)


def show_progress(lines):
    """Leaves out the router's and the instances' logs, which would land in the middle of the answer."""
    for line in lines:
        if not re.match(r"[\w-]+ \| ", line):
            print(line, end="", file=sys.stderr)


def main():
    command = [sys.executable, "-m", "launcher", *LAUNCH, *sys.argv[1:]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as launch:
        progress = threading.Thread(target=show_progress, args=(launch.stderr,))
        progress.start()
        try:
            if not (ready := launch.stdout.readline()):
                sys.exit(launch.wait())
            ready = json.loads(ready)
            session = connect(ready)
            ask(session, ready["url"])
            show_transfer(session, ready["url"])
        except KeyboardInterrupt:
            sys.exit(130)
        finally:
            launch.terminate()
            progress.join()


if __name__ == "__main__":
    main()
