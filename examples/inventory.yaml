# Hardware to plan for without having it.
#   disagg plan --inventory examples/inventory.yaml --prefill-instances 2 --prefill-tp 2 --decode-tp 8
nodes:
  - name: nvswitch-box
    gpus: 8
    gpu_memory: 80GiB
  - name: bridged-box
    gpus:
      - id: 0-2
      - id: 3
        memory_free: 10GiB
      - id: 4-5
    gpu_memory: 48GiB
    islands: [0-1, 2-3, 4-5]
    cores: 32
    memory: 256GiB
