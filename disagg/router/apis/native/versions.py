"""The built-in engine's served models: one for each version, as each has its own tokenizer, template and context."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from disagg.router.admission import Ticket
from disagg.router.apis.native.serving import ServedModel
from disagg.router.backends.native_pool import NativePool
from disagg.router.dispatch import bind_version
from disagg.router.http import ApiRequest

T = TypeVar("T")
ModelHandler = Callable[[ServedModel, ApiRequest], Awaitable[T]]


class ModelVersions:
    """Wraps route handlers, so that each gets the `ServedModel` of its request's version."""

    def __init__(self, pool: NativePool) -> None:
        self.by_version: dict[int, ServedModel] = {}  # replaced whole, and from another thread
        self._pool = pool
        self._in_use: dict[Ticket, ServedModel] = {}

    def replace(self, by_version: dict[int, ServedModel]) -> None:
        for version in self.by_version.keys() - by_version.keys():
            self.by_version[version].tokenizer.grammars.close()
        self.by_version = by_version

    def adapters_in_use(self) -> set[str]:
        return {digest for model in set(self._in_use.values()) for digest in model.adapters.values()}

    def for_generation(self, handler: ModelHandler[T]) -> Callable[[ApiRequest], Awaitable[T]]:
        """Binds the request to a version before it is tokenized."""

        async def handle(request: ApiRequest) -> T:
            version = await bind_version(self._pool, request, fallback=max(self.by_version))
            model = self.by_version[version]
            if model.adapters:
                self._in_use[request.ticket] = model
                request.ticket.on_finish.callback(self._in_use.pop, request.ticket, None)
            return await handler(model, request)

        return handle

    def for_lookup(self, handler: ModelHandler[T]) -> Callable[[ApiRequest], Awaitable[T]]:
        """For a request that needs no engine, and so never waits. It gets the newest version that serves."""

        async def handle(request: ApiRequest) -> T:
            models = self.by_version
            serving = [instance.version for instance in self._pool.instances if instance.admits]
            return await handler(models[max(serving, default=min(models))], request)

        return handle
