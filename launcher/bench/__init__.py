"""`disagg bench`: measures a server's latency and throughput, and finds the best prefill/decode split of the GPUs."""
