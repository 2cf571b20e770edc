# An encoder and a decoder. Your own data needs the columns prompt and completion.
experiment_prefix: seq2seq
task: seq2seq
model_name_or_path: google/flan-t5-small
dataset: builtin:python-docstrings
seq_length: 128

learning_rate: 5e-4
num_train_epochs: 1
warmup_steps: 0.1
eval_steps: 0.25
max_eval_samples: 128

target_batch_size: 32
per_device_train_batch_size: auto
per_device_eval_batch_size: 8
