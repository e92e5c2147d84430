"""Samples random tokens under a request's grammar, and parses them as the router does. It needs no model."""

import random
import re
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher
from tokenizers import AddedToken, Tokenizer

from disagg.grammar import load_grammar_tokenizer
from disagg.router.apis.structured.grammars import Constraint, GrammarBuilder
from disagg.router.apis.structured.options import Function, StructuredOutputs
from disagg.router.apis.structured.output_parser import OutputFormat
from disagg.router.apis.structured.schema.final_check import find_miss
from disagg.router.apis.structured.syntax import TOOL_SYNTAXES, find_syntax
from tests.parsing import parse

MARKER = r"</?(?:arg_\w+|[\w:]*tool_call\|?)>|<(?!｜DSML)[|｜].*?>|\[[A-Z_]+\]|｜DSML｜"
ENDINGS = ["\n</parameter>\n", "</parameter>\n", "</arg_value>", "</｜DSML｜parameter>", "*** End Patch", *'"]}@,\n']
MAX_STEPS = 20_000


def syntax_named(name):
    return find_syntax(TOOL_SYNTAXES, name, "")


class Vocabulary:
    """A checkpoint's tokens. With `markers_are_tokens`, the syntaxes' markers are added, as real models have them."""

    def __init__(self, checkpoint, folder, markers_are_tokens):
        self.tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
        if markers_are_tokens:
            literals = " ".join(text for syntax in TOOL_SYNTAXES for text in syntax.literals)
            self.tokenizer.add_tokens([AddedToken(each) for each in sorted(set(re.findall(MARKER, literals)))])
        self.tokenizer.save(str(folder / "tokenizer.json"))
        self.for_grammars = load_grammar_tokenizer(folder, self.tokenizer.get_vocab_size())
        added = {token.content: id for id, token in self.tokenizer.get_added_tokens_decoder().items()}
        self.builder = GrammarBuilder(self.for_grammars, added)
        self.endings = [self.encode(text) for text in ENDINGS]

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def for_answer(self, schema):
        return self._compile(Constraint(StructuredOutputs(json=schema), "response_format"), OutputFormat(), None)

    def for_call(self, syntax, **function):
        function = Function(name="f", **function)
        output_format = OutputFormat(tool_syntax=syntax, tools={"f": function.parameter_types()}, parallel_calls=False)
        return self._compile(Constraint(functions=[function], must_call=True), output_format, "f")

    def _compile(self, constraint, output_format, name):
        matcher = LLMatcher(self.for_grammars, self.builder.build(constraint, output_format), log_level=0)
        return Sampler(self, matcher, output_format, self.builder.checks.get(name))


@dataclass
class Sampler:
    vocabulary: Vocabulary
    matcher: LLMatcher
    output_format: OutputFormat
    check: bytes | None

    def allows(self, text):
        matcher, tokens = self.matcher.deep_copy(), self.vocabulary.encode(text)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def miss(self, text):
        return self.check and find_miss(self.check, text)

    def sample(self, seed):
        """The JSON of the content, or of the call's arguments."""
        text = self._sample_text(random.Random(seed))
        if not self.output_format.tools:
            return text
        _, content, calls = parse([text], self.output_format)
        assert len(calls) == 1 and not content, text
        return calls[0][1]

    def _sample_text(self, rng):
        """Free text would go on for thousands of tokens, so every few tokens this tries to write an ending."""
        matcher, tokens, end = self.matcher.deep_copy(), [], self.vocabulary.for_grammars.eos_token
        for _ in range(MAX_STEPS):
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            assert not matcher.is_error(), matcher.get_error()
            chosen = [int(rng.choice(mask.nonzero()[0]))]
            if rng.random() < 0.4:
                fitting = [each for each in self.vocabulary.endings if matcher.validate_tokens(each) == len(each)]
                chosen = [end] if mask[end] else rng.choice(fitting or [chosen])
            if chosen == [end]:
                return self.vocabulary.tokenizer.decode(tokens, skip_special_tokens=False)
            assert matcher.consume_tokens(chosen)
            tokens += chosen
        raise AssertionError(f"The answer does not end: {self.vocabulary.tokenizer.decode(tokens[:200])}")
