# The recipe for home links: Muon on each peer, and sparse weight changes merged while training goes on.
# To train something else, copy this file and replace the first block. The steps are sized to the links.
experiment_prefix: home-internet
model_config_path: builtin:tiny-llama
tokenizer_path: builtin:bytes
dataset: builtin:python-stdlib
seq_length: 64
per_device_train_batch_size: 2
gradient_accumulation_steps: 1  # as tuned for this model. Leave it out for a large one
per_device_eval_batch_size: 64

total_samples: 38400
warmup_steps: 0.025
learning_rate: 4e-3

sync: local
target_batch_size: auto
sparse_top_k: auto
optim: muon
muon_momentum: 0.8
lr_scheduler_type: linear

# For the auxiliary peer.
assist_in_averaging: true
store_checkpoints: true
save_checkpoint_step_interval: 0.25
eval_steps: 0.25
