"""The OpenAI router and the built-in engine."""
