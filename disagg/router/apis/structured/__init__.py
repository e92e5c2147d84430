"""Structured output, tool calls and reasoning: the grammars that constrain them, and the parser that extracts them."""
