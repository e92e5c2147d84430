# A mixture of experts on 8 GPUs: tensor-parallel prefill on 0-3, data- and expert-parallel decode on 4-7.
#   disagg plan examples/eight-gpus.yaml --num-gpus 8
model: deepseek-ai/DeepSeek-V2-Lite-Chat
expert_parallel: true
gpu_memory_utilization: 0.85
block_size: 256
kv_cache_dtype: fp8

prefill:
  tp: 4
decode:
  dp: 4
  max_num_batched_tokens: 2048
