# One label for each text. Your own data needs the columns text and label.
experiment_prefix: classification
task: classification
model_name_or_path: distilbert/distilbert-base-uncased
dataset: builtin:python-docstrings
seq_length: 128

learning_rate: 5e-5
num_train_epochs: 1
warmup_steps: 0.1
eval_steps: 0.25

target_batch_size: 32
per_device_train_batch_size: auto
per_device_eval_batch_size: 16
