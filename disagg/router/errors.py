"""The errors that clients get, in OpenAI's format or Anthropic's."""

from typing import Any

from aiohttp import web

Json = dict[str, Any]

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
ANTHROPIC_ERROR_TYPES = ERROR_TYPES | {413: "request_too_large", 503: "overloaded_error"}
MAX_MESSAGE_LENGTH = 4096  # a message may quote the request, which can be megabytes long


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message[:MAX_MESSAGE_LENGTH])
        self.status = status
        self.param = param[:MAX_MESSAGE_LENGTH] if param else param
        self.code = code

    @property
    def type(self) -> str:
        return ERROR_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")

    def body(self) -> Json:
        return {"error": {"message": str(self), "type": self.type, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> Json:
        error_type = ANTHROPIC_ERROR_TYPES.get(self.status, self.type if self.status < 500 else "api_error")
        # Agents match on these words to decide when to compact their history.
        message = f"prompt is too long: {self}" if self.code == "context_length_exceeded" else str(self)
        details = {"details": {"error_code": self.code}} if self.code else {}
        return {"type": "error", "error": {"type": error_type, "message": message, **details}}

    def response(self, for_anthropic: bool = False) -> web.Response:
        headers = {"Retry-After": "1"} if self.status in (429, 503) else {}
        body = self.anthropic_body() if for_anthropic else self.body()
        return web.json_response(body, status=self.status, headers=headers)

    def raw_response(self) -> bytes:
        """The response as bytes of HTTP, for a connection that is about to be closed."""
        response = self.response()
        headers = {**response.headers, "Content-Length": len(response.text or ""), "Connection": "close"}
        lines = [f"HTTP/1.1 {self.status} {response.reason}", *(f"{name}: {value}" for name, value in headers.items())]
        return "\r\n".join([*lines, "", response.text or ""]).encode()
