"""A few steps of policy gradient against a running deployment. It teaches the model to answer in capital letters.

    export DISAGG_ADMIN_KEY=$(openssl rand -hex 16)
    disagg launch HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32 --detach
    python examples/train.py

Each batch of rollouts checks the update before it: the server's logprobs must match the trainer's own.
"""

import argparse
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import requests
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

QUESTION = "Greet a friend."
TEMPERATURE = 0.9


class Server:
    """The calls that TRL makes, with gloo in place of NCCL so that it runs anywhere on the deployment's host."""

    def __init__(self, url: str, key: str) -> None:
        self._url = url
        self._headers = {"Authorization": f"Bearer {key}"}
        size = 1 + self.call("/get_world_size", method="GET")["world_size"]
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
        info = dict(master_address="127.0.0.1", master_port=port, rank_offset=1, world_size=size, backend="gloo")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        with ThreadPoolExecutor() as threads:
            joining = threads.submit(self.call, "/init_weight_transfer_engine", init_info=info)
            self._group = dist.ProcessGroupGloo(store, 0, size)
            joining.result()

    def call(self, path: str, method: str = "POST", **body: Any) -> Any:
        reply = requests.request(method, self._url + path, json=body, headers=self._headers, timeout=600)
        if not reply.ok:
            raise SystemExit(f"{path}: {reply.json()['error']['message']}")
        return reply.json()

    def send_weights(self, model: torch.nn.Module) -> None:
        tensors = {name: each.detach().cpu() for name, each in model.named_parameters()}
        info = {
            "names": list(tensors),
            "dtype_names": [str(each.dtype).removeprefix("torch.") for each in tensors.values()],
            "shapes": [list(each.shape) for each in tensors.values()],
        }
        self.call("/pause?mode=keep")
        self.call("/start_weight_update")
        with ThreadPoolExecutor() as threads:
            receiving = threads.submit(self.call, "/update_weights", update_info=info)
            for tensor in tensors.values():
                self._group.broadcast(tensor.flatten().view(torch.uint8), 0).wait()
            receiving.result()
        self.call("/finish_weight_update")
        self.call("/resume")


def reward(text: str) -> float:
    return sum(map(str.isupper, text)) / max(len(text), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8192")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--tolerance", type=float, default=0.01, help="of a logprob; bfloat16 needs about 0.5")
    options = parser.parse_args()
    if "DISAGG_ADMIN_KEY" not in os.environ:
        parser.error("set DISAGG_ADMIN_KEY to the key that the deployment was launched with")

    try:
        server = Server(options.url, os.environ["DISAGG_ADMIN_KEY"])
    except requests.ConnectionError:
        parser.error(f"no deployment answers at {options.url}")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-5)
    chat = [{"role": "user", "content": QUESTION}]
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    sampling = dict(n=8, max_tokens=12, ignore_eos=True, temperature=TEMPERATURE, top_p=1, top_k=0)
    wanted = dict(logprobs=0, logprobs_mode="processed_logprobs", return_token_ids=True)

    for step in range(options.steps + 1):
        server.send_weights(model)  # also at first, as an earlier run may have left its own
        reply = server.call("/v1/completions", prompt=prompt, seed=step, **sampling, **wanted)
        choices = reply["choices"]
        answers = torch.tensor([each["token_ids"] for each in choices])  # [n, tokens]
        sampled = torch.tensor([each["logprobs"]["token_logprobs"] for each in choices])
        rewards = torch.tensor([reward(each["text"]) for each in choices])

        token_ids = torch.cat([torch.tensor(prompt).expand(len(answers), -1), answers[:, :-1]], 1)
        logits = model(token_ids, logits_to_keep=answers.shape[1]).logits / TEMPERATURE
        logprobs = logits.log_softmax(-1).gather(-1, answers[..., None])[..., 0]
        error = (logprobs.detach() - sampled).abs().max().item()
        print(f"step {step}: weights {reply['system_fingerprint']}, reward {rewards.mean():.3f}, error {error:.1e}")
        if error > options.tolerance:
            raise SystemExit("The server's logprobs differ from the trainer's.")

        if step < options.steps:
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
            (-advantages[:, None] * logprobs).mean().backward()
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    main()
