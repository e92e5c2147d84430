"""Compiles grammars in subprocesses, so that only safe ones reach an engine. Finished answers are validated there too.

A thread is not enough: a small schema can make llguidance (1.9) overflow its stack (a chain of 5,000 `$ref`s does), or
run for minutes with no way to interrupt it.
"""

import asyncio
import hashlib
import os
import pickle
import resource
import signal
import subprocess
import sys
from collections import OrderedDict, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from pydantic_core import to_json

from disagg.grammar import load_grammar_tokenizer
from disagg.router import limits
from disagg.router.apis.structured.grammars import Constraint, GrammarBuilder
from disagg.router.apis.structured.output_parser import OutputFormat
from disagg.router.apis.structured.schema.final_check import find_miss
from disagg.router.errors import ApiError
from topology.errors import Refused

CACHE_BYTES = 16 << 20  # of compiled grammars, per CompilerProcess
CACHE_ENTRY_BYTES = 512  # estimated overhead per entry
QUICK_SECONDS = 0.1  # CPU time limit of the quick queue; a typical schema takes a tenth of this
STACK_BYTES = 1 << 20  # smaller than any engine thread's stack, so that an overflow happens here first


class Refusal(NamedTuple):
    message: str
    param: str | None


class Grammar(NamedTuple):
    text: str
    seconds: float  # the CPU time that an engine will need to compile it
    # Constraints that the grammar cannot enforce, for `GrammarCompiler.check`. Keyed by tool name, or None for content.
    checks: dict[str | None, bytes]


class Verdict(NamedTuple):
    miss: str | None


class CompileJob(NamedTuple):
    constraint: Constraint
    output_format: OutputFormat


class CheckJob(NamedTuple):
    check: bytes
    text: str


Outcome = Grammar | Verdict | Refusal | None  # None if the job exceeded a limit


class GrammarCompiler:
    """Tries each job in a quick queue first. Jobs that time out move to a slow queue, so they do not block others."""

    def __init__(self, folder: Path, vocab_size: int, added_tokens: dict[str, int]) -> None:
        self._quick = CompilerProcess(folder, vocab_size, added_tokens, QUICK_SECONDS)
        self._slow = CompilerProcess(folder, vocab_size, added_tokens, limits.MAX_GRAMMAR_SECONDS)

    async def compile(self, constraint: Constraint, output_format: OutputFormat, tenant: str) -> Grammar:
        param = constraint.param
        as_json = to_json(constraint)
        if len(as_json) > limits.MAX_GRAMMAR_BYTES:
            message = f"{param} has {len(as_json)} bytes to enforce; the limit is {limits.MAX_GRAMMAR_BYTES}."
            raise ApiError(400, message, param)

        job = pickle.dumps(CompileJob(constraint, output_format))
        # Key by JSON, as pickles of equal objects may differ, and by tenant, as hit times would leak others' schemas.
        key = hashlib.sha256(as_json + to_json([output_format, tenant])).digest()
        outcome = await self._quick.run(key, job, tenant) or await self._slow.run(key, job, tenant)
        if outcome is None:
            allowance = f"{limits.MAX_GRAMMAR_SECONDS:g} s and {limits.MAX_GRAMMAR_MEMORY >> 20} MiB"
            raise ApiError(400, f"{param} is too deep or too complex to compile in {allowance}.", param)
        if isinstance(outcome, Refusal):
            raise ApiError(400, *outcome)
        assert isinstance(outcome, Grammar)
        return outcome

    async def check(self, check: bytes, text: str, tenant: str) -> str | None:
        """Validates a finished answer or call against one of `Grammar.checks`. Returns the error, or None if valid."""
        job = pickle.dumps(CheckJob(check, text))
        outcome = await self._quick.run_uncached(job, tenant) or await self._slow.run_uncached(job, tenant)
        if not isinstance(outcome, Verdict):
            return f"The schema is too complex to check the value in {limits.MAX_GRAMMAR_SECONDS:g} s."
        return outcome.miss

    def close(self) -> None:
        self._quick.close()
        self._slow.close()


class CompilerProcess:
    """A subprocess that runs one job at a time, with an LRU cache. It starts on first use, and exits at EOF."""

    def __init__(self, folder: Path, vocab_size: int, added_tokens: dict[str, int], seconds: float) -> None:
        self._arguments = (folder, vocab_size, added_tokens, seconds)
        self._process: subprocess.Popen[bytes] | None = None
        self._thread = ThreadPoolExecutor(1, "grammar")
        self._cache: OrderedDict[bytes, Outcome] = OrderedDict()
        self._cached_bytes = 0
        self._queue = asyncio.Lock()
        self._tenant_queues: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # one waiter each, for fairness

    async def run(self, key: bytes, job: bytes, tenant: str) -> Outcome:
        if key not in self._cache:
            async with self._tenant_queues[tenant], self._queue:
                if key not in self._cache:  # an identical job may have finished while we waited
                    loop = asyncio.get_running_loop()
                    self._cache[key] = await loop.run_in_executor(self._thread, self._exchange, job)
                    self._cached_bytes += _size_of(self._cache[key])
                    while self._cached_bytes > CACHE_BYTES and len(self._cache) > 1:
                        self._cached_bytes -= _size_of(self._cache.popitem(last=False)[1])
        self._cache.move_to_end(key)
        return self._cache[key]

    async def run_uncached(self, job: bytes, tenant: str) -> Outcome:
        async with self._tenant_queues[tenant], self._queue:
            return await asyncio.get_running_loop().run_in_executor(self._thread, self._exchange, job)

    def close(self) -> None:
        self._thread.submit(self._stop)

    def _exchange(self, job: bytes) -> Outcome:
        if self._process is None or self._process.poll() is not None:
            command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
            job = pickle.dumps(self._arguments) + job
        assert self._process.stdin and self._process.stdout
        try:
            self._process.stdin.write(job)
            self._process.stdin.flush()
            outcome: Outcome = pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self._stop()
            raise ApiError(503, "The process that compiles grammars has died. Send the request again.") from None
        return outcome

    def _stop(self) -> None:
        if self._process:
            with suppress(BrokenPipeError), self._process:  # leaving the Popen closes its pipes and reaps it
                self._process.kill()


def _size_of(outcome: Outcome) -> int:
    checks = outcome.checks.values() if isinstance(outcome, Grammar) else ()
    return CACHE_ENTRY_BYTES + sum(map(sys.getsizeof, [*(outcome or ()), *checks]))


def serve() -> None:
    """The subprocess's main loop. It forks for each job, so that a crash does not mean reloading the tokenizer."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the router may still be draining
    jobs = sys.stdin.buffer
    folder, vocab_size, added_tokens, seconds = pickle.load(jobs)
    builder: GrammarBuilder | Refusal
    try:
        builder = GrammarBuilder(load_grammar_tokenizer(folder, vocab_size), added_tokens)
    except Refused as error:
        builder = Refusal(str(error), None)

    while jobs.peek(1):  # type: ignore[union-attr]
        job = pickle.load(jobs)
        if isinstance(builder, Refusal):
            _reply(builder)
            continue
        child = os.fork()
        if not child:
            _limit_memory()
            _reply(_run_in_time(builder, job, seconds))
            os._exit(0)
        _, status = os.waitpid(child, 0)
        if status:
            _reply(None)


def _limit_memory() -> None:
    address_space = psutil.Process().memory_info().vms + limits.MAX_GRAMMAR_MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (address_space, address_space))
    resource.setrlimit(resource.RLIMIT_STACK, (STACK_BYTES, STACK_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _run_in_time(builder: GrammarBuilder, job: CompileJob | CheckJob, seconds: float) -> Outcome:
    """Runs a job. If it uses more than `seconds` of CPU time, SIGPROF kills this process."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        return _build(builder, *job) if isinstance(job, CompileJob) else Verdict(find_miss(*job))
    except ApiError as error:
        return Refusal(str(error), error.param)
    except (RecursionError, MemoryError):
        return None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _build(builder: GrammarBuilder, constraint: Constraint, output_format: OutputFormat) -> Grammar | Refusal:
    text = builder.build(constraint, output_format)
    if len(text) > limits.MAX_EXPANDED_GRAMMAR_BYTES:  # it is sent to the engines once per choice
        limit = limits.MAX_EXPANDED_GRAMMAR_BYTES
        message = f"{constraint.param} makes a grammar of {len(text)} bytes; the limit is {limit}."
        return Refusal(message, constraint.param)
    return Grammar(text, builder.seconds, builder.checks)


def _reply(outcome: Outcome) -> None:
    sys.stdout.buffer.write(pickle.dumps(outcome))
    sys.stdout.buffer.flush()
