"""The OpenAI API, on one deployment with unequal TP and block sizes."""

import json
import math
from collections import Counter

import openai
import pytest
import requests
import torch
from transformers import AutoTokenizer

from tests.answers import together
from tests.local_stack import events, local_stack, random_prompt
from tests.tiny_models import VOCAB, reference_logprobs, reference_model

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello, wörld"}]
PROMPT = random_prompt(40)


@pytest.fixture(scope="module")
def stack(tiny):
    with local_stack(
        tiny("llama"), {"prefill-0": dict(tp=2), "decode-0": dict(block_size=24), "decode-1": {}}
    ) as stack:
        yield stack
        stack.wait_until_idle()


def rounded(value):
    return json.loads(json.dumps(value), parse_float=lambda text: pytest.approx(float(text), abs=1e-3))


OPTIONS = [
    dict(n=3, temperature=1, seed=5),
    dict(prompt=["one", "two, longer"], n=2, temperature=0.7, seed=1),
    dict(prompt=[[5, 6, 7], PROMPT]),
    dict(echo=True, logprobs=2),
    dict(echo=True, logprobs=1, max_tokens=0),
    dict(echo=True, max_tokens=0),
    dict(max_tokens=1, logprobs=0),
    dict(temperature=1, seed=2, top_p=0.5),
    dict(temperature=1, seed=2, top_k=3),
    dict(temperature=1, seed=2, min_p=0.3),
    dict(presence_penalty=1.5),
    dict(frequency_penalty=-1),
    dict(repetition_penalty=1.7),
    dict(logit_bias={"0": 100}),
    dict(logit_bias={"0": 100}, min_tokens=5),
    dict(logit_bias={"0": 100}, ignore_eos=True),
    dict(logit_bias={"70": 100}, stop_token_ids=[70], min_tokens=2),
    dict(logit_bias={"70": 100}, stop="eee"),
    dict(messages=HELLO, logprobs=True, top_logprobs=3),
    dict(messages=HELLO, max_completion_tokens=4, n=2, temperature=1, seed=0),
    dict(messages=[{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]),
    dict(messages=HELLO, chat_template_kwargs={"speaker": "poet"}),
]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "+".join(options))
def test_every_option_gives_the_colocated_reply_streamed_or_not(stack, options):
    chat = "messages" in options
    body = ({} if chat else {"prompt": PROMPT}) | dict(max_tokens=20, temperature=0) | options
    path = CHAT if chat else "/v1/completions"
    split, alone = (
        stack.post(path, {"X-Disagg-Route": route}, **body, cache_salt=f"{route}{options}").json()
        for route in ("prefill-0,decode-0", "decode-1")
    )
    assert (split["choices"], split["usage"]) == (rounded(alone["choices"]), alone["usage"])

    *chunks, last = events(stack.post(path, **body, stream=True, stream_options={"include_usage": True}))
    assert last["choices"] == [] and last["usage"]["total_tokens"] == alone["usage"]["total_tokens"]
    for whole in alone["choices"]:
        parts = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == whole["index"]]
        text = "".join(part["delta"]["content"] if chat else part["text"] for part in parts)
        assert text == (whole["message"]["content"] if chat else whole["text"])
        assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + [whole["finish_reason"]]


def test_echo_scores_the_prompt_as_transformers_does_even_when_it_is_cached(stack):
    prompt = random_prompt(300)
    expected = reference_logprobs(stack.folder, prompt[:1], prompt[1:])
    for _ in range(2):
        choice = stack.complete(prompt, echo=True, logprobs=1, max_tokens=0)
        first, *scores = choice["logprobs"]["token_logprobs"]
        assert first is None and choice["usage"]["completion_tokens"] == 0
        assert scores == pytest.approx(expected[range(299), prompt[1:]].tolist(), abs=1e-3)
        best = [max(top.values()) for top in choice["logprobs"]["top_logprobs"][1:]]
        assert best == pytest.approx(expected.amax(1).tolist(), abs=1e-3)


def test_repetition_penalty_is_transformers(stack):
    model = reference_model(stack.folder)
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=25, repetition_penalty=1.5, eos_token_id=None)
    assert stack.complete(PROMPT, max_tokens=25, repetition_penalty=1.5)["token_ids"] == expected[0, 40:].tolist()


def test_penalties_of_one_request_leave_its_neighbours_alone(stack):
    penalties = [dict(repetition_penalty=1.5), {}, dict(frequency_penalty=-1), dict(presence_penalty=2, min_tokens=9)]

    def answer(penalty):
        return stack.complete(random_prompt(10 + len(penalty)), "decode-1", max_tokens=40, **penalty)["token_ids"]

    assert together(answer, penalties) == [answer(penalty) for penalty in penalties]


def test_presence_and_frequency_penalties_count_generated_tokens(stack):
    tokens = stack.complete(PROMPT, max_tokens=30, presence_penalty=-1.5, frequency_penalty=0.4)["token_ids"]
    assert len(set(tokens)) < 25
    for place, logprobs in enumerate(reference_logprobs(stack.folder, PROMPT, tokens)):
        counts = torch.bincount(torch.tensor(tokens[:place], dtype=torch.long), minlength=VOCAB)
        assert tokens[place] == (logprobs - 0.4 * counts + 1.5 * (counts > 0)).argmax()


@pytest.mark.parametrize("narrowing", [{}, {"top_k": 4}, {"top_p": 0.5}, {"min_p": 0.25}])
def test_samples_follow_the_narrowed_distribution(stack, narrowing):
    chances, order = (reference_logprobs(stack.folder, [9], [0])[0] / 0.4).softmax(0).sort(descending=True)
    kept = (chances.cumsum(0) - chances < narrowing.get("top_p", 2)) & (
        chances >= chances[0] * narrowing.get("min_p", 0)
    )
    kept[narrowing.get("top_k", VOCAB) :] = False
    chances = chances * kept / (chances * kept).sum()
    body = dict(prompt=[9], max_tokens=1, temperature=0.4, n=128, return_token_ids=True, **narrowing)
    drawn = Counter(c["token_ids"][0] for seed in range(4) for c in stack.post(**body, seed=seed).json()["choices"])
    assert drawn.keys() <= set(order[kept].tolist())
    for token, chance in zip(order[:4].tolist(), chances.tolist(), strict=False):
        assert abs(drawn[token] - 512 * chance) <= 4 * math.sqrt(512 * chance * (1 - chance))


@pytest.mark.parametrize(
    ("options", "text", "reason", "tokens"),
    [
        (dict(max_tokens=1), "e", "length", 1),
        (dict(stop="e"), "", "stop", 1),
        (dict(stop=["x", "eee"], include_stop_str_in_output=True), "eee", "stop", 3),
        (dict(stop="eex", max_tokens=4), "eeee", "length", 4),
        (dict(stop="e", min_tokens=2), "ee", "stop", 3),
        (dict(stop_token_ids=[70]), "", "stop", 1),
        (dict(logit_bias={"0": 100}), "", "stop", 1),
        (dict(logit_bias={"0": 100, "70": 50}, min_tokens=3), "eee", "stop", 4),
    ],
)
def test_ways_to_finish_even_at_the_first_token_give_every_block_back(stack, options, text, reason, tokens):
    choice = stack.complete(random_prompt(200), **dict(logit_bias={"70": 100}, ignore_eos=False) | options)
    assert (choice["text"], choice["finish_reason"], choice["usage"]["completion_tokens"]) == (text, reason, tokens)
    stack.wait_until_idle()


def test_text_is_the_tokenizers_although_characters_span_tokens(stack):
    choice = stack.complete("é", max_tokens=200, temperature=2, seed=1)
    assert choice["text"] == AutoTokenizer.from_pretrained(stack.folder).decode(choice["token_ids"], True)
    assert any(ord(character) > 127 and character != "\ufffd" for character in choice["text"])


def test_logprobs_give_each_tokens_own_bytes_and_its_place_in_the_text(stack):
    choice = stack.post(CHAT, messages=HELLO, max_tokens=60, temperature=2, seed=1, logprobs=True).json()["choices"][0]
    pieces = [bytes(entry["bytes"]) for entry in choice["logprobs"]["content"] if len(entry["bytes"]) == 1]
    assert b"".join(pieces).decode(errors="replace") == choice["message"]["content"] and max(pieces) > b"\x7f"
    logprobs = stack.complete("a é<turn>b", echo=True, logprobs=0, max_tokens=1)["logprobs"]
    assert logprobs["tokens"][:6] == ["a", " ", "\\xc3", "\\xa9", "<turn>", "b"]
    assert logprobs["text_offset"] == [0, 1, 2, 2, 3, 9, 10]


def test_continuous_usage_counts_each_choice_so_far(stack):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = dict(prompt=PROMPT, n=2, max_tokens=3, logit_bias={"70": 100}, stream=True, stream_options=options)
    *chunks, last = events(stack.post(**body))
    for index in range(2):
        usages = [chunk["usage"] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert usages == [dict(prompt_tokens=40, completion_tokens=n, total_tokens=40 + n) for n in (1, 2, 3)]
    assert last["usage"]["total_tokens"] == 46


def test_tokenize_and_detokenize(stack):
    tokens = stack.post("/tokenize", prompt="naïve 🙂").json()["tokens"]
    assert stack.post("/detokenize", tokens=tokens).json() == {"prompt": "naïve 🙂"}
    tokens = stack.post("/tokenize", messages=HELLO, chat_template_kwargs={"speaker": "poet"}).json()["tokens"]
    assert stack.post("/detokenize", tokens=tokens).json()["prompt"] == "<turn>user: Hello, wörld<end><turn>poet: "


def test_the_official_client(stack):
    client = openai.OpenAI(base_url=f"{stack.url}/v1", api_key="unused")
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    ask = dict(model="tiny", messages=HELLO, max_completion_tokens=8, temperature=0, user="someone")
    reply = client.chat.completions.create(**ask, logprobs=True, top_logprobs=2)
    assert [len(entry.top_logprobs) for entry in reply.choices[0].logprobs.content] == [2] * 8
    deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(**ask, stream=True)]
    assert deltas[0].role == "assistant" and "".join(d.content for d in deltas) == reply.choices[0].message.content
    assert client.completions.create(model="tiny", prompt="Hi", temperature=0).usage.completion_tokens == 16
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="other", prompt="Hi")


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (dict(prompt=[5] * 2048), "context length is 2048"),
        (dict(max_tokens=2048), "context length is 2048"),
        (dict(prompt="x" * 100_000), "context length"),
        (dict(prompt=[VOCAB]), "outside the vocabulary"),
        (dict(prompt=[-1]), "outside the vocabulary"),
        (dict(prompt=[1 << 70]), "outside the vocabulary"),
        (dict(logit_bias={str(VOCAB): 1}), "outside the vocabulary"),
        (dict(stop_token_ids=[VOCAB]), "outside the vocabulary"),
        (dict(prompt=""), "empty"),
        (dict(prompt=[]), "prompt"),
        (dict(prompt=[1.5]), "prompt"),
        (dict(prompt=["a"] * 1025), "1024"),
        (dict(prompt=["a"] * 9, n=128), "1024"),
        (dict(n=129), "n:"),
        (dict(prompt=[5] * 2000, n=100, echo=True, logprobs=20), "prompt logprobs"),
        (dict(stop=["a"] * 33), "stop"),
        (dict(stop="a" * 257), "stop"),
        (dict(temperature=-1), "temperature"),
        (dict(max_tokens="many"), "max_tokens"),
        (dict(min_tokens=9, max_tokens=8), "min_tokens"),
        (dict(stream=True, stream_options={"include_prices": True}), "stream_options.include_prices"),
        (dict(best_of=3), "best_of"),
        (dict(suffix="end"), "suffix"),
        (dict(guided_regex="a+"), "guided_regex"),
        (dict(kv_transfer_params={"remote_host": "127.0.0.1"}), "kv_transfer_params"),
        (dict(use_beam_search=True), "--engine vllm"),
        (dict(allowed_token_ids=[VOCAB]), "outside the vocabulary"),
        (dict(allowed_token_ids=[]), "allowed_token_ids"),
        (dict(bad_words=["a"] * 129), "bad_words"),
        (dict(prompt_logprobs=1, stream=True), "prompt_logprobs"),
        (dict(messages=HELLO, response_format={"type": "json_schema"}), "json_schema is missing"),
        (dict(messages=HELLO, tools=[{"type": "function"}]), "tools"),
        (dict(messages=HELLO, top_logprobs=2), "top_logprobs"),
        (dict(messages=HELLO, chat_template_kwargs={"chat_template": "mine"}), "chat_template"),
        (dict(messages=[{"role": "user", "content": [{"type": "image_url"}]}]), "content of type image_url"),
        (dict(messages=HELLO, documents=[{"text": "It rains."}]), "would leave out documents"),
        (dict(messages=[]), "messages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_a_400_that_names_the_cause(stack, body, named):
    reply = stack.post(CHAT, **body) if "messages" in body else stack.post(**{"prompt": "Hi"} | body)
    assert reply.status_code == 400
    assert named in reply.json()["error"]["message"] and reply.json()["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize(
    ("data", "status"),
    [(b"{", 400), (b"[]", 400), (b"\xff", 400), (b'{"prompt": "\\ud800"}', 400), (b'{"top_p": NaN}', 400),
     (b"[" * 5000 + b"]" * 5000, 400), (b" " * (9 << 20), 413)],
    ids=range(7),
)  # fmt: skip
def test_a_malformed_body_is_refused_and_the_server_goes_on(stack, data, status):
    reply = requests.post(f"{stack.url}/v1/completions", data=data, timeout=60)
    assert reply.status_code == status and reply.json()["error"]["message"]
    assert stack.complete("Hi", max_tokens=2)["finish_reason"] == "length"


def test_a_request_id_reaches_the_reply_and_every_log_but_the_prompt_does_not(stack, caplog):
    caplog.set_level("INFO")
    for stream in (False, True):
        reply = stack.post(headers={"X-Request-Id": "mine-1"}, prompt="a secret plan", max_tokens=3, stream=stream)
        assert reply.headers["X-Request-Id"] == "mine-1" and b"mine-1" in reply.content
    assert "mine-1: prefill" in caplog.text and "mine-1: decode" in caplog.text and "secret" not in caplog.text
    assert stack.post(headers={"X-Request-Id": "a\tb"}, prompt="Hi").headers["X-Request-Id"].isalnum()


def test_metrics_agree_with_status(stack):
    stack.complete("Hello")
    stack.wait_until_idle()
    metrics = requests.get(f"{stack.url}/metrics", timeout=30).text
    sent = metrics.split('disagg_kv_bytes_sent_total{name="prefill-0",role="prefill"} ')[1].split()[0]
    assert float(sent) == stack.total("kv_bytes_sent") > 0
    assert "disagg_first_token_seconds_bucket" in metrics
    assert f'disagg_preemptions_total{{name="decode-0",role="decode"}} {stack.total("preemptions"):.1f}' in metrics


def test_the_models_generation_defaults_apply_unless_overridden(tiny):
    folder = tiny("qwen3", seed=1)
    (folder / "generation_config.json").write_text(
        json.dumps({"top_k": 1, "max_new_tokens": 7, "eos_token_id": [0, 1]})
    )
    with local_stack(folder, {"colocated-0": {}}) as stack:
        greedy = stack.complete("Hi")["token_ids"]
        assert stack.complete("Hi", temperature=None, seed=1)["token_ids"] == greedy
        assert stack.complete("Hi", temperature=None, seed=1, top_k=-1)["token_ids"] != greedy
        assert stack.post(CHAT, messages=HELLO, ignore_eos=True).json()["usage"]["completion_tokens"] == 7
        assert stack.complete("Hi", logit_bias={"1": 100}, ignore_eos=False)["finish_reason"] == "stop"
