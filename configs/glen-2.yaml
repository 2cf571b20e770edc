# GLEN's second phase: a new run, from the model of the first.
experiment_prefix: glen-2
task: glen-2
load_pretrained_st5_checkpoint: outputs/glen-1/model
dataset: [documents.tsv, queries.tsv]
max_input_length: 156
p_max_len: 64
freeze_embeds: true
train_n_passages: 2
grad_cache: true
gc_p_chunk_size: 32

learning_rate: 1e-4
weight_decay: 0
adam_epsilon: 1e-8
warmup_steps: 0.05
total_steps: 30
eval_steps: 0.5

sync: local
compression: fp16
overlap: false
target_batch_size: 128
per_device_train_batch_size: 32
per_device_eval_batch_size: 64
