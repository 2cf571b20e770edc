# After `potluck codeparrot clean`, `tokenizer` and `init`. Sized for builtin:small-gpt2 on CPUs; CodeParrot's own
# values are in the comments.
experiment_prefix: codeparrot
task: codeparrot
model_ckpt: ./codeparrot-model
dataset_name_train: codeparrot-clean
seq_length: 128             # 1024
seed: 1

learning_rate: 2e-3         # 2e-4
lr_scheduler_type: cosine
weight_decay: 0.1
num_warmup_steps: 40        # 750
max_train_steps: 600        # 50000
eval_steps: 0.25

target_batch_size: 32       # 512
train_batch_size: 16        # 2, with gradient_checkpointing: true
valid_batch_size: 32        # 2
