"""Stands in for an engine's ranks: their runner and their connectors.

A KV slot holds a hash of the weights and of every token up to its own. The next token depends on all the slots that
attention reads. So a block that is stale, overwritten, wrongly shared or from other weights changes the answer.
"""

from array import array
from collections import Counter, deque
from functools import partial
from types import SimpleNamespace

from disagg.scheduler.plan import StepResult
from kv_transfer import messages
from kv_transfer.connector import TIMEOUT
from tests.simulation.network import later

EOS, VOCAB = 0, 40
GARBAGE = -1


def next_token(kv):
    return hash(tuple(kv)) % VOCAB


def right_answer(weights, prompt, max_tokens):
    kv, answer = [weights], []
    for token in prompt:
        kv.append(hash((kv[-1], token)))
    while len(answer) < max_tokens and EOS not in answer[-1:]:
        answer.append(next_token(kv[1:]))
        kv.append(hash((kv[-1], answer[-1])))
    return answer


class Device:
    blocks_leader = False

    def __init__(self, engine, weights, rng, storage):
        self.receives, self.sends = {}, {}  # the open hand-offs
        self.links = set()
        self.is_untouchable = False  # its weights are being replaced, or its memory has been given back
        self.frames_to_lose = self.frames_to_corrupt = 0
        self._engine, self.weights, self._rng = engine, weights, rng
        self._block_size, self._num_ranks = engine.settings.block_size, engine.settings.tp
        self._memory = {}  # by slot
        self._sequences = {}
        self._steps = deque()  # each launched plan, with the blocks whose copies have started since its launch
        self._writers = {}  # by block: the hand-off or load that may still write to it
        self._storing = Counter()  # the blocks that are being copied off the device
        self._storage = storage
        self._buffers = {}  # by segment: the blocks that are yet to be written
        if engine.settings.disk_cache:
            storage.disk.open(partial(engine.on_event, engine.core.on_connector_event))

    def lose_kv(self):
        assert not (self._steps or self._writers or self._storing or self.sends), "the KV cache is still in use"
        self._memory = dict.fromkeys(self._memory, GARBAGE)

    def launch(self, plan):
        assert not self.is_untouchable
        self._steps.append((plan, set()))
        if len(self._steps) == 1:
            self._start_step()

    def apply(self, command):
        assert not self.is_untouchable or isinstance(command, messages.UpdateSegments), command
        match command:
            case messages.Link():
                self.links.add(command.peer)
                self._report(messages.LinkReady(command.peer, 1e9 if command.sending else None))
            case messages.Unlink():
                self.links.discard(command.peer)
            case messages.Send():
                assert command.peer in self.links
                self.sends[command.id] = SimpleNamespace(command=command, start=None, is_computed=command.is_computed)
            case messages.SendFrom() if command.id in self.sends:
                self.sends[command.id].start = command.starts[0]
                if self.sends[command.id].is_computed and self._rng.random() < 0.5:  # as a follower would, at once
                    self._write_frame(command.id)
                    return
                self._send_if_ready(command.id)
            case messages.Receive():
                assert command.peer in self.links
                self.receives[command.id] = command
                for block in self._blocks_of(command):
                    assert self._writers.setdefault(block, command.id) == command.id, "two writers"
                    assert block not in self._storing, "a block is reused while it is being stored"
            case messages.StartDeadline():
                later(TIMEOUT, self._end_receive, command.id, "no frame came")
            case messages.Release():
                self.sends.pop(command.id, None)
                self._close_receive(command.id)
            case messages.CopyBlocks():
                self._start_copy(command)
            case messages.WriteSegment():
                self._storage.disk.write(command.segment, partial(self._finish_write, command))
            case messages.UpdateSegments():
                self._storage.disk.update(command)

    def on_frame(self, handoff, kv, is_corrupt):
        if command := self.receives.get(handoff):
            slots = self._slots(array("i", command.block_tables[0]), command.starts[0], command.ends[0])
            self._memory.update(zip(slots, [GARBAGE] * len(kv) if is_corrupt else kv, strict=True))
            self._end_receive(handoff, "a frame failed its checksum" if is_corrupt else None)

    def _start_step(self):
        """A slow step lets transfers overtake it."""
        plan, _ = self._steps[0]
        is_slow = self._rng.random() < (0.002 if plan.only_decodes else 0.25)
        later((0.05 if is_slow else 0.005) + plan.num_tokens / 20_000, self._finish_step)

    def _finish_step(self):
        """The work happens only now, as late as a GPU could do it."""
        plan, copied_meanwhile = self._steps.popleft()
        for removed in plan.removed_ids:
            del self._sequences[removed]
        for new in plan.new_sequences:
            assert new.id not in self._sequences
            self._sequences[new.id] = SimpleNamespace(tokens=array("i", new.token_ids), table=array("i"), chain=[])
        writers = {}
        for chunk in plan.chunks:
            sequence = self._sequences[chunk.id]
            sequence.table.frombytes(b"".join(chunk.new_blocks))
            chain = sequence.chain
            for token in sequence.tokens[len(chain) : chunk.end]:
                chain.append(hash((chain[-1] if chain else self.weights, token)))
            for position, slot in enumerate(self._slots(sequence.table, chunk.start, chunk.end), chunk.start):
                block = slot // self._block_size
                assert block not in self._writers and writers.setdefault(block, chunk.id) == chunk.id, "two writers"
                assert block not in copied_meanwhile, "a block is copied before it has been computed"
                assert block not in self._storing, "a block is reused while it is being stored"
                self._memory[slot] = chain[position]
        sampled = {}
        for chunk in (each for each in plan.chunks if each.sample):
            sequence = self._sequences[chunk.id]
            sequence.tokens.append(next_token(map(self._memory.get, self._slots(sequence.table, 0, chunk.end))))
            sampled[chunk.id] = [sequence.tokens[-1]]
            if chunk.id in self.sends:
                self.sends[chunk.id].is_computed = True
                self._send_if_ready(chunk.id)
        if self._steps:
            self._start_step()
        self._engine.on_event(self._engine.core.on_step_finished, StepResult(sampled))

    def _send_if_ready(self, handoff):
        send = self.sends[handoff]
        if send.is_computed and send.start is not None:
            later(self._rng.uniform(0, 0.004), self._write_frame, handoff)

    def _write_frame(self, handoff):
        send = self.sends.pop(handoff, None)
        if not send or self._engine.is_dead:
            return
        slots = self._slots(array("i", send.command.block_tables[0]), send.start, send.command.ends[0])
        receiver = self._engine.device_at(send.command.peer)
        if self.frames_to_lose:
            self.frames_to_lose -= 1
        elif receiver:
            kv = [self._memory[slot] for slot in slots]
            later(self._rng.uniform(0, 0.002), receiver.on_frame, handoff, kv, self.frames_to_corrupt > 0)
            self.frames_to_corrupt = max(self.frames_to_corrupt - 1, 0)
        self._report(messages.TransferDone(handoff, len(slots)))

    def _end_receive(self, handoff, error):
        if self._close_receive(handoff):
            done = messages.TransferDone(handoff, 1)
            self._report(done, messages.TransferFailed(handoff, error) if error else done)

    def _close_receive(self, handoff):
        command = self.receives.pop(handoff, None)
        for block in self._blocks_of(command) if command else ():
            del self._writers[block]
        return command

    def _start_copy(self, command):
        """A follower applies a command at once, so a copy must not touch a block that a launched step will write."""
        on_device = {block for part in command.parts for block in part.device_blocks}
        for _, copied_meanwhile in self._steps:
            copied_meanwhile |= on_device
        for block in on_device:
            assert block not in self._writers, "a block is copied while it is in use"
            if command.is_store:
                self._storing[block] += 1
            else:
                assert block not in self._storing, "a block is reused while it is being stored"
                self._writers[block] = command.id
                self._memory.update(dict.fromkeys(self._slots([block], 0, self._block_size), GARBAGE))
        later(self._rng.uniform(0, 0.1 if self._rng.random() < 0.05 else 0.01), self._finish_copy, command)

    def _finish_copy(self, command):
        """A block is kept with the hash that it was stored under, which stands for its checksum."""
        if self._engine.is_dead:
            return
        lost, storage = set(), self._storage
        for part in command.parts:
            if part.segment and command.is_store:
                self._buffers[part.segment] = {}
                assert len(self._buffers) <= messages.MAX_SEGMENT_WRITES
            kept = self._buffers[part.segment] if part.segment and command.is_store else storage.blocks_in(part.segment)
            hashes = messages.split_hashes(part.hashes)
            for block, slot, block_hash in zip(part.device_blocks, part.slots, hashes, strict=True):
                slots = self._slots([block], 0, self._block_size)
                if command.is_store:
                    self._storing -= Counter([block])
                    kept[slot] = block_hash, [self._memory[each] for each in slots]
                    continue
                del self._writers[block]
                if slot in kept and kept[slot][0] == block_hash:
                    self._memory.update(zip(slots, kept[slot][1], strict=True))
                else:
                    lost.add((part.group, block))
        self._report(messages.TransferDone(command.id), messages.TransferDone(command.id, lost=frozenset(lost)))

    def _finish_write(self, command):
        """Some find the disk full."""
        blocks, is_full = self._buffers.pop(command.segment.name), self._rng.random() < 0.02
        self._storage.files[command.segment.name] = {} if is_full else blocks
        lost = frozenset((0, slot) for slot in blocks if is_full)
        self._report(messages.TransferDone(command.id), messages.TransferDone(command.id, lost=lost))

    def _report(self, event, of_one_rank=None):
        """Each rank reports in its own time."""
        for each in [of_one_rank or event, *[event] * (self._num_ranks - 1)]:
            later(self._rng.uniform(0, 0.003), self._engine.on_event, self._engine.core.on_connector_event, each)

    def _slots(self, table, start, end):
        size = self._block_size
        return [table[position // size] * size + position % size for position in range(start, end)]

    def _blocks_of(self, receive):
        size = self._block_size
        return array("i", receive.block_tables[0])[receive.starts[0] // size : -(-receive.ends[0] // size)]
