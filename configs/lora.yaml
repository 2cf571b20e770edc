# LoRA adapters on a Hub model. Only they are exchanged; each trainer fetches the frozen weights from the Hub.
# For a large model, add --gradient_checkpointing, and on a CPU --bf16.
experiment_prefix: lora
model_name_or_path: HuggingFaceTB/SmolLM2-135M
lora_r: 8
dataset: builtin:python-stdlib
seq_length: 128

learning_rate: 1e-3
total_samples: 960
warmup_steps: 0.1
eval_steps: 0.25
max_eval_samples: 64

target_batch_size: 32
per_device_train_batch_size: auto
per_device_eval_batch_size: 4
