# GLEN's first phase, sized for a few hundred documents on CPUs. docs/glen.md describes the files.
experiment_prefix: glen-1
task: glen-1
model_name_or_path: google-t5/t5-small
dataset: [documents.tsv, queries.tsv]
max_input_length: 156
freeze_embeds: true

learning_rate: 1e-3
decoder_learning_rate: 1e-3
weight_decay: 1e-4
adam_epsilon: 1e-8
warmup_steps: 0.05
total_steps: 40
eval_steps: 0.5

sync: local
compression: fp16
overlap: false
target_batch_size: 384
per_device_train_batch_size: 32
per_device_eval_batch_size: 64
