# One prefill and one decode instance on any machine, with no GPU.
#   disagg launch examples/cpu.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
device: cpu
max_model_len: 4096
kv_cache_memory: 512MiB
