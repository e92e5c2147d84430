"""A trainer's weights, from its broadcasts to the ranks.

One receiver on each node joins the trainer's group, and writes the tensors to a safetensors file in memory. The ranks
then load that file in place, as they would a checkpoint. So a trainer that dies halfway, or sends bad weights, leaves
the old ones serving, and no engine ever waits in a collective with it.
"""

import asyncio
import logging
import secrets
from base64 import b64decode
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any

from msgspec import Meta, Struct

from disagg.checkpoint.headers import Mismatch, StoredTensors, usual_name
from disagg.checkpoint.hub import find_folder
from disagg.checkpoint.sent_tensors import ALIGNMENT, Broadcast, FileLayout, SentTensor
from disagg.layers.context import Communicator
from disagg.settings import Address, Collectives, ReceivedFile
from disagg.tasks import run_all
from launcher.errors import Failed
from launcher.planning import ResolvedConfig
from launcher.planning.tensors import NoHeaders, read_headers
from launcher.ray.receiver_actor import ReceiverActor
from launcher.supervisor.actor_group import ActorGroup
from launcher.supervisor.backends import visible_devices
from launcher.supervisor.changes import ChangeQueue
from launcher.supervisor.pausing import Pauser
from launcher.supervisor.rank_control import Weights
from launcher.supervisor.supervisor import Supervisor
from launcher.supervisor.version_files import ReceivedUpdate, list_names
from topology.errors import Refused
from topology.plan import RankPlan

JOIN_SECONDS = 330
RECEIVE_SECONDS = 1800  # TRL's own limit
DEFAULT_BUFFER_BYTES = 1 << 30
FIRST_VLLM_THAT_SPLITS = (0, 35)
BufferBytes = Annotated[int, Meta(ge=ALIGNMENT)]
log = logging.getLogger(__name__)


class InitInfo(Struct, kw_only=True):
    rank_offset: Annotated[int, Meta(ge=1)]
    world_size: int
    master_address: str | None = None
    master_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    nccl_unique_id_b64: str | None = None
    backend: Collectives | None = None  # our own: NCCL by default, and gloo on the CPU
    packed: bool = False
    packed_buffer_size_bytes: BufferBytes = DEFAULT_BUFFER_BYTES
    use_load_plan: bool | None = None  # only a vLLM that splits tensors sends this key


class UpdateInfo(Struct):
    names: list[str] = []  # none means those of the last update
    dtype_names: list[str] = []
    shapes: list[tuple[Annotated[int, Meta(ge=1)], ...]] = []
    src: int = 0
    packed: bool = False  # up to vLLM 0.27, it comes here and not in InitInfo
    packed_buffer_size_bytes: BufferBytes = DEFAULT_BUFFER_BYTES


class WeightUpdates:
    def __init__(self, supervisor: Supervisor, queue: ChangeQueue, pauser: Pauser) -> None:
        self._supervisor = supervisor
        self._context = supervisor.context
        self._queue = queue
        self._pauser = pauser
        self._receivers: ActorGroup | None = None
        self._by_node: dict[str, Any] = {}  # the receivers' handles, once all have joined
        self._init = InitInfo(rank_offset=1, world_size=0)
        self._last_tensors: dict[int, list[SentTensor]] = {}  # by the rank that sent them
        self._pending: list[ReceivedUpdate] | None = None  # between `start` and `finish`
        self._is_busy = False

    @property
    def world_size(self) -> int:
        return len(self._first_ranks())

    async def init(self, info: InitInfo) -> None:
        """It replaces any earlier group, so a new run of a trainer needs no clean-up."""
        target, ranks = self._queue.target, self._first_ranks()
        backend = info.backend or ("nccl" if target.resolved.device == "cuda" else "gloo")
        if backend == "nccl" and target.resolved.device != "cuda":
            raise Refused("This deployment runs on the CPU, so it receives weights over gloo, not NCCL.")
        master = _master_of(info, backend)
        if info.rank_offset + len(ranks) > info.world_size:
            raise Refused(
                f"world_size {info.world_size} has no room for {len(ranks)} receivers from rank {info.rank_offset} on."
            )
        await self.shut_down()
        receivers = self._receivers = ActorGroup(self._context, "receiver")

        async def join(index: int, rank: RankPlan) -> Any:
            devices = visible_devices(rank, target.resolved.inventory) if backend == "nccl" else ""
            environment = target.config.env | {"CUDA_VISIBLE_DEVICES": devices}
            handle = await receivers.spawn(ReceiverActor, RankPlan(rank.node, None), f"#{index}", environment)
            call = handle.join.remote(backend, master, info.rank_offset + index, info.world_size)
            await receivers.get(call, JOIN_SECONDS)
            return handle

        try:
            handles = await run_all(join(index, rank) for index, rank in enumerate(ranks))
        except (Failed, Refused) as error:
            await self._drop(receivers)
            raise type(error)(f"Cannot join the trainer's group: {error}") from None
        self._init, self._by_node = info, {rank.node: handle for rank, handle in zip(ranks, handles, strict=True)}

    async def shut_down(self) -> None:
        """Also ends a call that waits for a trainer that has died."""
        if self._receivers:
            await self._drop(self._receivers)

    def start(self) -> None:
        if not self._by_node:
            raise Refused("No trainer is connected. Call /init_weight_transfer_engine first.")
        self._check_not_busy()
        self._discard_pending()
        self._pending = []

    async def receive(self, info: UpdateInfo) -> None:
        """If it fails, the group is closed, as the trainer's broadcasts and the receivers' would be out of step."""
        receivers, nodes, pending = self._receivers, self._by_node, self._pending
        if receivers is None or pending is None:
            raise Refused("No update is in progress. Call /start_weight_update first.")
        self._check_not_busy()
        name = secrets.token_hex(8)

        async def receive_on(node: str, handle: Any) -> ReceivedFile:
            file = await receivers.get(self._context.nodes[node].agent.new_received_file.remote(name, layout.num_bytes))
            call = handle.receive.remote(file, layout.header, broadcasts, info.src)
            received: ReceivedFile = await receivers.get(call, RECEIVE_SECONDS)
            return received

        self._is_busy = True
        self._context.unfinished_updates.add(name)
        try:
            layout = FileLayout(self._tensors_of(info))
            broadcasts = self._broadcasts(info, layout)
            await asyncio.to_thread(check_tensors, self._queue.target.resolved, layout)
            files = await run_all(receive_on(node, handle) for node, handle in nodes.items())
            if len({file.digest for file in files}) > 1:
                raise Failed("the nodes received different bytes")
        except (Failed, Refused) as error:
            log.warning("A trainer's update failed: %s", error)
            await self._drop(receivers)
            advice = "The old weights stay. Call /init_weight_transfer_engine again."
            raise type(error)(f"The update failed: {str(error).rstrip('.')}. {advice}") from None
        finally:
            self._is_busy = False
        pending.append(ReceivedUpdate(name, frozenset(layout.headers), dict(zip(nodes, files, strict=True))))

    async def finish(self) -> str | None:
        """Checks the update, and then loads it on every instance. Returns the new fingerprint."""
        self._check_not_busy()
        pending, self._pending = self._pending, None
        if not pending:
            raise Refused("No weights have been received since /start_weight_update.")
        self._is_busy = True
        try:
            async with self._queue.exclusive():
                target = self._queue.target
                weights = Weights(target, _without_superseded([*target.files.received, *pending]))
                await self._pauser.change_weights(weights)
        except (Failed, Refused) as error:
            log.warning("A trainer's update was refused: %s", error)
            raise Refused(f"The update was refused, and the old weights stay: {error}") from None
        finally:
            self._is_busy = False
            self._discard_pending()
        log.info("Took a trainer's update of %d tensors", sum(len(each.tensor_names) for each in pending))
        return next((each.fingerprint for each in self._supervisor.instances if each.has_loaded(weights)), None)

    def _first_ranks(self) -> list[RankPlan]:
        """One for each node. Its receiver shares that rank's GPU."""
        ranks = [rank for spec in self._context.desired.instances.values() for rank in spec.plan.ranks]
        return list({rank.node: rank for rank in reversed(ranks)}.values())

    def _check_not_busy(self) -> None:
        if self._is_busy:
            raise Refused("An earlier call is still receiving or loading weights.")

    def _tensors_of(self, info: UpdateInfo) -> list[SentTensor]:
        if not len(info.names) == len(info.dtype_names) == len(info.shapes):
            raise Refused("names, dtype_names and shapes differ in length")
        if info.names:
            dtypes = (name.removeprefix("torch.") for name in info.dtype_names)
            self._last_tensors[info.src] = list(map(SentTensor, info.names, dtypes, info.shapes))
        if info.src not in self._last_tensors:
            raise Refused("it names no tensors")
        return self._last_tensors[info.src]

    def _broadcasts(self, info: UpdateInfo, layout: FileLayout) -> list[Broadcast]:
        """A trainer does not say how it packs, and a wrong guess would hang NCCL or misplace bytes."""
        if not 0 <= info.src < self._init.rank_offset:
            raise Refused(f"src {info.src} is not one of the trainer's ranks")
        if info.packed or not self._init.packed:
            return layout.broadcasts("whole" if info.packed else "none", info.packed_buffer_size_bytes)
        size, version = self._init.packed_buffer_size_bytes, self._context.config.trainer_vllm_version
        whole, split = layout.broadcasts("whole", size), layout.broadcasts("split", size)
        if self._init.use_load_plan is not None or whole == split:
            return split
        if version is None:
            raise Refused(
                "vLLM 0.35 changed how tensors are packed, and this trainer does not say which way it uses. Name its "
                "vLLM's version, as in `disagg apply --trainer-vllm-version 0.36`"
            )
        return split if tuple(map(int, version.split(".")[:2])) >= FIRST_VLLM_THAT_SPLITS else whole

    async def _drop(self, receivers: ActorGroup) -> None:
        if receivers is self._receivers:
            self._receivers, self._by_node, self._last_tensors = None, {}, {}
            if self._pending is not None:
                self._discard_pending()
        await receivers.stop()

    def _discard_pending(self) -> None:
        self._pending = None
        self._context.unfinished_updates.clear()
        self._context.free_unused_updates()


def check_tensors(resolved: ResolvedConfig, layout: FileLayout) -> None:
    """Raises Refused if a tensor does not fit the model. One that no layer would read must be in its checkpoint."""
    assert resolved.spec
    settings = replace(resolved.section_settings("decode"), tp=1, dp=1, expert_parallel=False, dual_batch_overlap=False)
    model = resolved.spec.build(settings, Communicator(), Communicator())
    wanted = list(model.wanted_tensors())
    if model.draft and resolved.spec.draft and not resolved.spec.draft.checkpoint:
        wanted += model.draft.wanted_tensors()

    sent, unread = StoredTensors(layout.headers), set(layout.headers)
    for tensor in wanted:
        if found := sent.find(tensor.source.name):
            try:
                unread.discard(sent.require(tensor).stored_name)
            except Mismatch:
                raise Refused(
                    f"{found.stored_name} is {found.header.dtype} {found.header.shape}, but the model needs "
                    f"{tensor.kind} {tensor.source.checkpoint_shape}"
                ) from None
    known = {"lm_head.weight"}  # it may be tied
    if unread and (folder := find_folder(resolved.model_location, resolved.config.revision)):
        with suppress(NoHeaders):
            known |= set(map(usual_name, read_headers(resolved.model_location, folder, hub_seconds=0)))
    if unknown := sorted(name for name in unread if usual_name(name) not in known):
        raise Refused(f"the model has no tensor {list_names(unknown)}. Send them under their names in its checkpoint")


def _master_of(info: InitInfo, backend: Collectives) -> Address | bytes:
    if info.master_address and info.master_port and not info.nccl_unique_id_b64:
        return info.master_address, info.master_port
    with suppress(ValueError):
        unique_id = b64decode(info.nccl_unique_id_b64 or "", validate=True)
        if len(unique_id) == 128 and backend == "nccl" and not info.master_address:
            return unique_id
    raise Refused("init_info needs master_address and master_port, or for NCCL 128 bytes in nccl_unique_id_b64.")


def _without_superseded(updates: list[ReceivedUpdate]) -> tuple[ReceivedUpdate, ...]:
    kept: list[ReceivedUpdate] = []
    newer_names: set[str] = set()
    for update in reversed(updates):
        if not update.tensor_names <= newer_names:
            kept.append(update)
            newer_names |= update.tensor_names
    return tuple(reversed(kept))
