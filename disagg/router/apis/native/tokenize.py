"""/tokenize, /detokenize and /tokenizer_info on the built-in engine, in vLLM's format."""

from collections.abc import Sequence

import msgspec

from disagg.router.apis.native.chat import ChatPrompt, read_images, tokenize_chat
from disagg.router.apis.native.serving import ServedModel, TokenIds
from disagg.router.apis.request_body import RequestBody
from disagg.router.errors import ApiError
from disagg.router.http import ApiRequest


class TokenizeRequest(RequestBody):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeRequest(RequestBody):
    tokens: TokenIds


async def tokenize(model: ServedModel, request: ApiRequest) -> bytes:
    max_tokens, salt = model.max_tokenize_tokens, request.tenant.cache_salt("")
    if "messages" in request.body:
        chat = model.parse(ChatPrompt, request)
        images = await read_images(model, request, chat, salt)
        token_ids = await tokenize_chat(model, request, chat, max_tokens, salt, images=images)
    else:
        body = model.parse(TokenizeRequest, request)
        token_ids = await model.encode(body.prompt, body.add_special_tokens, max_tokens, salt)
    _check_length(model, token_ids, "prompt")
    return msgspec.json.encode(
        {"count": len(token_ids), "max_model_len": model.max_model_len, "tokens": list(token_ids)}
    )


async def detokenize(model: ServedModel, request: ApiRequest) -> bytes:
    body = model.parse(DetokenizeRequest, request)
    _check_length(model, body.tokens, "tokens")
    model.tokenizer.check_token_ids(body.tokens, "tokens")
    return msgspec.json.encode({"prompt": await model.tokenizer.decode_prompt(body.tokens)})


async def tokenizer_info(model: ServedModel, request: ApiRequest) -> bytes:
    return msgspec.json.encode(model.tokenizer.description)


def _check_length(model: ServedModel, token_ids: Sequence[int], param: str) -> None:
    if len(token_ids) > model.max_tokenize_tokens:
        raise ApiError(400, f"That is {len(token_ids)} tokens; the limit is {model.max_tokenize_tokens}.", param)
