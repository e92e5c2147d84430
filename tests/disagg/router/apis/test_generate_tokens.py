from tests.local_stack import events, local_stack, random_prompt

PATH = "/inference/v1/generate"
PROMPT = random_prompt(20)
# What SkyRL sends
SAMPLING = dict(min_tokens=1, skip_special_tokens=True, include_stop_str_in_output=True, stop=None, top_k=-1, min_p=0.0)


def test_token_ids_in_and_out_agree_with_completions(tiny):
    options = SAMPLING | dict(max_tokens=6, temperature=1.0, seed=3, logprobs=1, ignore_eos=True)
    with local_stack(tiny("llama"), prefix_caching=False) as stack:
        expected = stack.complete(PROMPT, **options)
        body = stack.post(PATH, model="tiny", token_ids=PROMPT, sampling_params=options).json()
        [choice] = body["choices"]
        assert (choice["token_ids"], choice["finish_reason"]) == (expected["token_ids"], "length")
        assert [each["logprob"] for each in choice["logprobs"]["content"]] == expected["logprobs"]["token_logprobs"]

        chunks = events(stack.post(PATH, token_ids=PROMPT, sampling_params=options, stream=True))
        assert [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]] == expected["token_ids"]
        body = stack.post(PATH, token_ids=PROMPT, sampling_params=options | dict(n=3, prompt_logprobs=0)).json()
        assert len(body["choices"]) == 3 and len(body["prompt_logprobs"]) == len(PROMPT)
        assert stack.status()["active_requests"] == 0

        for wrong, name in [({"token_ids": [10**9]}, "token_ids"), ({"token_ids": PROMPT, "features": {}}, "features")]:
            reply = stack.post(PATH, **wrong)
            assert (reply.status_code, reply.json()["error"]["param"]) == (400, name)
