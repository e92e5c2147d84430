# A real mixture of experts that runs on a CPU. The threshold is plain transformers' score on these questions.
#   disagg accuracy examples/evals/granite-3.1-1b-a400m.yaml
model_name: ibm-granite/granite-3.1-1b-a400m-instruct
accuracy_threshold: 0.34
tolerance: 0.02
num_questions: 100
num_fewshot: 5
max_model_len: 2048
server_args: --dtype float32
