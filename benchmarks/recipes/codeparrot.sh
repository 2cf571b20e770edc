#!/usr/bin/env bash
# The whole pipeline on this Python's standard library, in the working folder. Its arguments go to the swarm.
set -euo pipefail
for completions in canonical empty; do  # first, since without consent these stop the script
    potluck codeparrot humaneval --completions $completions --output_file $completions.json
done
stdlib=$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')
mapfile -t sources < <(find "$stdlib" -mindepth 1 -maxdepth 1 ! -name '*-packages' | sort)
potluck codeparrot clean --dataset_name "${sources[@]}" --samples_per_file 500
potluck codeparrot tokenizer --vocab_size 4096
potluck codeparrot init --config_name builtin:small-gpt2
potluck local codeparrot --peers 2 --share_data --dashboard false --save_dir run "$@"
potluck codeparrot perplexity --model_ckpt run/aux/model --batch_size 32
potluck codeparrot humaneval --model_ckpt run/aux/model --n_samples 10 --max_new_tokens 64
