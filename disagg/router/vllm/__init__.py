"""The router's side of vLLM: it forwards bodies as they are, in the two legs that vLLM's KV connectors expect."""
