"""The OpenAI API for the built-in engine: requests to jobs, and tokens to replies."""
