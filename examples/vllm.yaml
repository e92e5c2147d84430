# vLLM as the engine, here for a quantized checkpoint.
#   disagg launch examples/vllm.yaml --dry-run --num-gpus 4
model: Qwen/Qwen3-8B-AWQ
engine: vllm
block_size: 128
env:
  VLLM_LOGGING_LEVEL: WARNING

prefill:
  instances: 2
decode:
  tp: 2
  vllm_args: [--seed, 1]
