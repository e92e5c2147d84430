"""Runs the output parser over a text that comes in pieces."""

import random

from disagg.router.apis.structured.output_parser import OutputParser
from disagg.router.apis.structured.stop_strings import StopStringMatcher


def parse_blocks(pieces, output_format, stop=(), is_cut=False, stream=True):
    """The answer as [kind, text] or [tool's name, arguments], and the stop string and the malformed call, if any."""
    stop_strings = StopStringMatcher(list(stop), include_stop=False)
    parser = OutputParser(output_format, stop_strings)
    deltas = []
    for piece in pieces:
        parser.push(piece)
        if stream:
            deltas += parser.message.take_deltas()
        if stop_strings.matched:
            break
    parser.finish(is_cut)
    blocks, last_kind = [], None
    for delta in deltas + parser.message.take_deltas():
        if delta.name or delta.kind != last_kind:
            blocks.append([delta.name or delta.kind, ""])
        blocks[-1][1] += delta.text
        last_kind = delta.kind
    return blocks, stop_strings.matched, parser.message.malformed_call


def parse(pieces, output_format):
    """The reasoning, the content, and each call's name and arguments."""
    blocks, _, _ = parse_blocks(pieces, output_format)
    reasoning, content = ("".join(text for each, text in blocks if each == kind) for kind in ("reasoning", "text"))
    return reasoning, content, [block for block in blocks if block[0] not in ("reasoning", "text")]


def cut(text, seed):
    rng = random.Random(seed)
    places = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(len(text) + 1)))
    return [text[start:end] for start, end in zip([0, *places], [*places, len(text)], strict=True)]
