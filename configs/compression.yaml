# A compressor of two layers before a frozen SmolLM2, sized for CPUs. docs/compression.md has the paper's settings.
experiment_prefix: compression
task: compression
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
super_tokenizer_num_hidden_layers: 2
dataset: builtin:python-stdlib
seq_length: 128
window_size: 64
compression_ratios: [2, 4, 8]

learning_rate: 1e-3
warmup_steps: 0.1
total_steps: 300
max_eval_samples: 128

target_batch_size: 16
per_device_train_batch_size: 8
per_device_eval_batch_size: 16
