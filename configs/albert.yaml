# ALBERT from scratch, with whole-word masks, LAMB and the large batches of the first volunteer runs.
# The schedule is 512M samples, so name a corpus to match, such as:
#   --dataset Salesforce/wikitext --dataset_config_name wikitext-103-raw-v1
experiment_prefix: albert
task: masked-lm
model_config_path: albert/albert-base-v2
tokenizer_path: albert/albert-base-v2
dataset: builtin:python-stdlib
seq_length: 512

optim: lamb
learning_rate: 0.0025
lr_scheduler_type: linear
total_steps: 31250
warmup_steps: 3125
adam_epsilon: 1e-6
weight_decay: 0.01
max_grad_norm: 1.0
clamp_value: 10000

target_batch_size: 16384
per_device_train_batch_size: auto
per_device_eval_batch_size: 4
max_eval_samples: 64
