# The recipe for home links: Muon on each peer, and sparse weight changes merged while training goes on.
# To train something else, copy this file and replace the first block. docs/speed.md says how to size the second.
experiment_prefix: home-internet
model_config_path: builtin:tiny-llama
tokenizer_path: builtin:bytes
dataset: builtin:python-stdlib
seq_length: 64
per_device_train_batch_size: 2
gradient_accumulation_steps: 1  # as tuned for this model. Leave it out for a large one
per_device_eval_batch_size: 64

# 60 batches for each of four peers in a step.
target_batch_size: 480
total_steps: 80
warmup_steps: 2
learning_rate: 4e-3

sync: local
compression: sparse
sparse_top_k: 512
overlap: true
optim: muon
muon_momentum: 0.8
lr_scheduler_type: linear

# Each peer's own: its uplink, in Mbit/s.
bandwidth: 20

# For the auxiliary peer.
assist_in_averaging: true
store_checkpoints: true
save_checkpoint_step_interval: 20
eval_steps: 20
