# A byte-level Llama of 0.36M parameters learns Python from the standard library's source. Nothing is downloaded.
experiment_prefix: tiny-lm
model_config_path: builtin:tiny-llama
tokenizer_path: builtin:bytes
dataset: builtin:python-stdlib
seq_length: 64

optim: muon
learning_rate: 6e-3
lr_scheduler_type: linear
warmup_steps: 10
total_steps: 200

target_batch_size: 72
per_device_train_batch_size: 12
per_device_eval_batch_size: 64

# For the auxiliary peer.
assist_in_averaging: true
store_checkpoints: true
save_checkpoint_step_interval: 25
eval_steps: 50
