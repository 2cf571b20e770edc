#!/usr/bin/env bash
# A compressor for Python's documentation, in the working folder. Its arguments go to the swarm.
set -euo pipefail
python "$(dirname "$0")/python_docs.py" docs.jsonl
potluck local compression --peers 2 --dataset docs.jsonl --share_data --dashboard false --output_dir run "$@"
potluck compression perplexity --super_tokenizer_name_or_path run/aux/model
python -c 'import zipapp; print(zipapp.create_archive.__doc__)' > context.txt
potluck compression generate --super_tokenizer_name_or_path run/aux/model --context context.txt --max_length 128
