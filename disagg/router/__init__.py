"""The OpenAI API in front of the instances: it tokenizes, routes, hands off, retries and counts."""
