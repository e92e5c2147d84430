"""POST /inference/v1/generate, vLLM's route for token ids in and out. SkyRL samples its rollouts with it."""

from dataclasses import replace

from pydantic import Field

from disagg.router.apis.native.completions import CompletionRequest
from disagg.router.apis.native.formatting import ChoiceOutput, ResponseFormatter, TokenLogprobs
from disagg.router.apis.native.generation import Generation
from disagg.router.apis.native.serving import ServedModel, TokenIds
from disagg.router.apis.request_body import RequestBody
from disagg.router.errors import Json
from disagg.router.http import ApiRequest, Payloads


class GenerateRequest(RequestBody):
    token_ids: TokenIds = Field(min_length=1)
    sampling_params: Json = Field(default_factory=dict)
    cache_salt: str = ""
    priority: int = 0
    stream: bool = False


async def generate_tokens(model: ServedModel, request: ApiRequest) -> Payloads:
    outer = model.parse(GenerateRequest, request)
    fixed = {"prompt": outer.token_ids, "stream": outer.stream, "return_token_ids": True, "echo": False}
    passed_on = outer.model_dump(include={"model", "cache_salt", "priority"}, exclude_none=True)
    options = outer.sampling_params | fixed | passed_on
    body = model.parse(CompletionRequest, replace(request, body=options))
    if body.n > 1:  # admission saw no `n` at the top level
        request.ticket.take_slots(body.n - 1)
    generation = Generation(model, request, body, TokenFormatter(model, request, body))
    await generation.constrain(body.answer_constraint())
    await generation.add_prompt(body.truncate(model, outer.token_ids), "token_ids")
    return generation.run()


class TokenFormatter(ResponseFormatter):
    id_prefix = "generate"
    response_object = "generate"
    chunk_object = "generate"

    def format_content(self, output: ChoiceOutput) -> Json:
        return {}

    def format_logprobs(self, entries: list[TokenLogprobs]) -> Json:
        def described(token_id: int, logprob: float) -> Json:
            return {"token": f"token_id:{token_id}", "logprob": logprob}

        content = [
            described(token_id, logprobs.chosen) | {"top_logprobs": [described(*each) for each in logprobs.top]}
            for token_id, logprobs, _ in entries
            if logprobs
        ]
        return {"content": content}

    def place_prompt_field(self, choice: Json, name: str, value: object) -> None:
        if name == "prompt_logprobs":  # the client has the prompt's token ids already
            self.header[name] = value
