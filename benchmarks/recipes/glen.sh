#!/usr/bin/env bash
# Both phases on FOLDOC, in the working folder. Its arguments go to the swarms.
set -euo pipefail
python "$(dirname "$0")/foldoc.py" .
potluck glen evaluate --infer_dir google-t5/t5-small --task glen-1 --dataset documents.tsv queries.tsv
potluck local glen-1 --peers 2 --share_data --dashboard false --output_dir phase-1 "$@"
potluck glen evaluate --infer_dir phase-1/aux/model
potluck local glen-2 --peers 2 --share_data --dashboard false --output_dir phase-2 \
    --load_pretrained_st5_checkpoint phase-1/aux/model "$@"
for reranking in cosine random; do
    potluck glen evaluate --infer_dir phase-2/aux/model --reranking $reranking
done
potluck glen index --infer_dir phase-2/aux/model
potluck glen search --infer_dir phase-2/aux/model --num_return_sequences 3 --query "a protocol for sending electronic mail"
