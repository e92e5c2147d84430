# Both roles on one 80 GB GPU. Fixed KV sizes give decode, which holds every running request, the larger cache.
#   disagg launch examples/one-gpu.yaml
model: Qwen/Qwen3-8B
share_gpus: true
max_model_len: 20000

prefill:
  kv_cache_memory: 8GiB
decode:
  kv_cache_memory: 24GiB
