"""vLLM's routes for trainers, with its parameters, defaults and replies. The routers pass them on to here."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any, TypeVar

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from launcher.supervisor.changes import ChangeQueue
from launcher.supervisor.pausing import PauseMode, Pauser, WakeTag
from launcher.supervisor.supervisor import Supervisor
from launcher.supervisor.weight_updates import InitInfo, UpdateInfo, WeightUpdates
from topology.errors import Refused

Json = dict[str, Any]
T = TypeVar("T")
Handler = Callable[[Json], Awaitable[Json]]  # takes the query's parameters and the body's fields together


class _Pause(Struct):
    mode: PauseMode = "abort"
    clear_cache: bool = True


class _Sleep(Struct):
    level: Annotated[int, Meta(ge=0, le=2)] = 1
    mode: PauseMode = "abort"
    drain: bool = False  # our own: first give running requests --drain-timeout to finish


class _Wake(Struct):
    tags: list[WakeTag] | None = None


class _Init(Struct):
    init_info: InitInfo


class _Update(Struct):
    update_info: UpdateInfo


class _Unload(Struct):
    lora_name: str


class _Load(_Unload):
    lora_path: str
    load_inplace: bool = False


class _Rpc(Struct):
    method: str
    kwargs: Json = {}


class AdminRoutes:
    def __init__(self, supervisor: Supervisor, queue: ChangeQueue) -> None:
        self._queue = queue
        self._pauser = Pauser(supervisor, queue)
        self.updates = WeightUpdates(supervisor, queue, self._pauser)
        self._handlers: dict[str, Handler] = {
            "pause": self._pause,
            "resume": self._resume,
            "is_paused": self._is_paused,
            "sleep": self._sleep,
            "wake_up": self._wake_up,
            "is_sleeping": self._is_sleeping,
            "reset_prefix_cache": self._reset_prefix_cache,
            "get_world_size": self._get_world_size,
            "server_info": self._server_info,
            "init_weight_transfer_engine": self._init,
            "shutdown_weight_transfer_engine": self._shut_down,
            "start_weight_update": self._start,
            "update_weights": self._update,
            "finish_weight_update": self._finish,
            "collective_rpc": self._collective_rpc,
            "v1/load_lora_adapter": self._load_adapter,
            "v1/unload_lora_adapter": self._unload_adapter,
        }
        # SkyRL adds these methods to vLLM's workers. No other can be called, as the route would run any code.
        self._rpc_methods: dict[str, Handler] = {
            "skyrl_start_weight_update": self._start,
            "update_weights_nccl": self._update,
            "skyrl_finish_weight_update": self._finish,
            "skyrl_sleep_for_weight_sync": lambda _: self._sleep({"level": 2, "mode": "keep"}),
            "skyrl_wake_for_weight_sync": partial(self._wake_up, ends_pause=False),
        }

    async def handle(self, request: web.Request) -> Json:
        name = request.match_info["name"]
        if name not in self._handlers:
            raise web.HTTPNotFound
        if not self._queue.target.backend.updates_in_place:
            raise Refused(f"/{name} needs the built-in engine, and this deployment runs vLLM.")
        fields = msgspec.json.decode(await request.read() or b"{}", type=Json | None) or {}
        fields |= {key: request.query.getall(key) if key == "tags" else value for key, value in request.query.items()}
        return await self._handlers[name](fields)

    async def _pause(self, fields: Json) -> Json:
        options = _parse(fields, _Pause)
        await self._pauser.pause(options.mode, options.clear_cache)
        return {"status": "paused"}

    async def _resume(self, _: Json) -> Json:
        await self._pauser.resume()
        return {"status": "resumed"}

    async def _is_paused(self, _: Json) -> Json:
        return {"is_paused": self._pauser.is_paused}

    async def _sleep(self, fields: Json) -> Json:
        options = _parse(fields, _Sleep)
        drain_seconds = self._queue.target.config.drain_timeout if options.drain else 0
        await self._pauser.sleep(options.level, options.mode, drain_seconds)
        return {"status": "sleeping", "level": options.level}

    async def _wake_up(self, fields: Json, ends_pause: bool = True) -> Json:
        tags = _parse(fields, _Wake).tags
        await self._pauser.wake(tags or (), ends_pause)
        return {"status": "sleeping" if self._pauser.is_sleeping else "awake", "tags": tags}

    async def _is_sleeping(self, _: Json) -> Json:
        return {"is_sleeping": self._pauser.is_sleeping}

    async def _reset_prefix_cache(self, _: Json) -> Json:
        """`reset_running_requests` needs nothing, as a running request never has the KV of other weights."""
        await self._pauser.reset_prefix_cache()
        return {"success": True}

    async def _get_world_size(self, _: Json) -> Json:
        return {"world_size": self.updates.world_size}

    async def _server_info(self, _: Json) -> Json:
        """The fields that TRL reads. It refuses a quantized model, but --quantization fp8 takes 16-bit weights."""
        resolved = self._queue.target.resolved
        model_config = {
            "model": resolved.served_model_name,
            "dtype": f"torch.{resolved.dtype}",
            "max_model_len": resolved.max_model_len,
            "logprobs_mode": resolved.config.logprobs_mode,
            "quantization": "checkpoint" if resolved.spec and resolved.spec.quantization else None,
        }
        parallel_config = {"world_size": self.updates.world_size, "data_parallel_size": 1}
        lora = resolved.config.model_dump(include={"max_loras", "max_lora_rank"}) if resolved.config.max_loras else None
        return {"vllm_config": {"model_config": model_config, "parallel_config": parallel_config, "lora_config": lora}}

    async def _init(self, fields: Json) -> Json:
        await self.updates.init(_parse(fields, _Init).init_info)
        return {"message": "Weight transfer initialized"}

    async def _shut_down(self, _: Json) -> Json:
        await self.updates.shut_down()
        return {"message": "Weight transfer shut down"}

    async def _start(self, fields: Json) -> Json:
        if fields.get("is_checkpoint_format") is False:
            raise Refused("Send the tensors as the checkpoint has them, with is_checkpoint_format true.")
        self.updates.start()
        return {"message": "Weight update started"}

    async def _update(self, fields: Json) -> Json:
        if isinstance(info := fields.get("update_info"), dict) and any(key.startswith("ipc_") for key in info):
            raise Refused("Weights cannot be sent by CUDA IPC, whose handles are pickles. Send them over NCCL.")
        await self.updates.receive(_parse(fields, _Update).update_info)
        return {"message": "Weights updated"}

    async def _finish(self, _: Json) -> Json:
        return {"message": "Weight update finished", "system_fingerprint": await self.updates.finish()}

    async def _load_adapter(self, fields: Json) -> Json:
        load = _parse(fields, _Load)
        await self._queue.set_adapter(load.lora_name.strip(), load.lora_path, load.load_inplace)
        return {"message": f"Success: LoRA adapter {load.lora_name!r} added successfully."}

    async def _unload_adapter(self, fields: Json) -> Json:
        name = _parse(fields, _Unload).lora_name
        await self._queue.set_adapter(name.strip(), None, may_replace=False)
        return {"message": f"Success: LoRA adapter {name!r} removed successfully."}

    async def _collective_rpc(self, fields: Json) -> Json:
        call = _parse(fields, _Rpc)
        if call.method not in self._rpc_methods:
            raise Refused(f"There is no method {call.method!r}. The methods are {', '.join(self._rpc_methods)}.")
        return {"results": [await self._rpc_methods[call.method](call.kwargs)]}


def _parse(fields: Json, kind: type[T]) -> T:
    return msgspec.convert(fields, kind, strict=False)  # a query's values are text
