# Fine-tunes all of a Hub model on running text. For your own, pass --dataset, and --share_data to send it to the others.
experiment_prefix: causal-lm
model_name_or_path: distilbert/distilgpt2
dataset: builtin:python-stdlib
seq_length: 128

learning_rate: 1e-4
total_samples: 960
warmup_steps: 0.1
eval_steps: 0.25
max_eval_samples: 64

target_batch_size: 32
per_device_train_batch_size: auto
per_device_eval_batch_size: 4
