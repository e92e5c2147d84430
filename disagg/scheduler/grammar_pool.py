"""A cache of compiled grammars, for later requests that use the same grammar.

The matchers of a compiled grammar share its lexer, which has a lock, grows with use, and fails for all of them once it
is too large. So a compiled grammar serves one sequence at a time.
"""

from collections import OrderedDict

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

LIMITS = LLParserLimits(verbose_errors=False)  # a verbose error would put the answer's text in the log
MAX_IDLE_BYTES = 128 << 20
SMALLEST_BYTES = 128 << 10  # a grammar's assumed size, before any measured growth
MAX_USES = 100  # by then, the lexer may have grown in increments too small to measure


class CompiledGrammar:
    def __init__(self, text: str, cache_salt: str, tokenizer: LLTokenizer | None) -> None:
        self.key = (cache_salt, text)  # per tenant, or timing would reveal other tenants' schemas
        self.tokenizer = tokenizer
        self.num_bytes = len(text) + SMALLEST_BYTES
        self.num_uses = 0
        self._initial: LLMatcher | None = None

    def new_matcher(self) -> LLMatcher:
        """The first call compiles the grammar."""
        if self._initial is None:
            assert self.tokenizer, "this model has no tokenizer for grammars"
            self._initial = LLMatcher(self.tokenizer, self.key[1], log_level=0, limits=LIMITS)
        return self._initial.deep_copy()


class GrammarPool:
    def __init__(self, tokenizer: LLTokenizer | None) -> None:
        self.idle_bytes = 0
        self._tokenizer = tokenizer
        self._idle: OrderedDict[tuple[str, str], list[CompiledGrammar]] = OrderedDict()  # least recently used first

    def take(self, text: str, cache_salt: str) -> CompiledGrammar:
        key = (cache_salt, text)
        grammar = self._pop(key) if key in self._idle else CompiledGrammar(text, cache_salt, self._tokenizer)
        grammar.num_uses += 1
        return grammar

    def give_back(self, grammar: CompiledGrammar) -> int:
        """Takes back the grammar of a sequence that ended without an error. Returns the bytes evicted."""
        if grammar.num_uses >= MAX_USES or grammar.num_bytes > MAX_IDLE_BYTES // 4:
            return grammar.num_bytes
        self._idle.setdefault(grammar.key, []).append(grammar)
        self._idle.move_to_end(grammar.key)
        self.idle_bytes += grammar.num_bytes
        bytes_freed = 0
        while self.idle_bytes > MAX_IDLE_BYTES:
            bytes_freed += self._pop(next(iter(self._idle))).num_bytes
        return bytes_freed

    def _pop(self, key: tuple[str, str]) -> CompiledGrammar:
        grammar = self._idle[key].pop()
        if not self._idle[key]:
            del self._idle[key]
        self.idle_bytes -= grammar.num_bytes
        return grammar
