#!/usr/bin/env bash
# Which decoding strategy gives diverse responses in a conversation? See docs/recipes.md.
# shellcheck source=scripts/recipe.sh disable=SC2154
source "$(dirname "$0")/recipe.sh"

all=groups,sampling,nucleus,heads,heads-always,mbr
option strategies $all $all sampling,heads "to compare with beam search"
option pairs N 0 8000 "training pairs; 0 for all"
option vocab-size N 4000 2000 "joint subwords"
option epochs N 6 3 "of training"
option posts N 1000 200 "validation and test posts; 0 for all"
option nbest N 5 5 "responses to each post"
start "Train a response model on Topical-Chat, and compare the decoding strategies." "$@"

corpus topical-chat
for side in post response; do
    save "text/train.$side" first "$pairs" "$data/topical-chat/train.$side.gz"
    save "text/valid.$side" first "$posts" "$data/topical-chat/valid.$side.gz"
    save "text/test.$side" first "$posts" "$data/topical-chat/test.$side.gz"
done
# results/dialogue was trained with the 931 pairs that share a sentence with a held-out set.
step prepare fairseq-ext prepare --source-lang post --target-lang response --vocab-size "$vocab_size" \
    --train text/train --valid text/valid --test text/test --keep-overlap --destdir data --overwrite
train model data dialogue optimization.max_epoch="$epochs"

for name in beam ${strategies//,/ }; do
    case $name in
    beam) flags=(--beam 5) ;;
    groups) flags=(--beam "$nbest" --diverse-beam-groups "$nbest") ;;
    sampling) flags=(--sampling --temperature 0.7) ;;
    nucleus) flags=(--sampling --sampling-topp 0.9) ;;
    heads) flags=(--sampling-heads) ;;
    heads-always) flags=(--sampling-heads --sampling-heads-k 8) ;;
    mbr) flags=(--diverse-mbr) ;;
    esac
    # Without n-gram blocking, a small response model repeats a phrase up to the length limit.
    flags+=(--no-repeat-ngram-size 3)
    meanwhile save "$name/responses.txt" fairseq-ext translate data --path "$(best model)" \
        --input data/test.post --nbest "$nbest" "${flags[@]}"
    system "$name" "$name/responses.txt" flags="${flags[*]}" nbest="$nbest" pairs="$pairs" epochs="$epochs"
done
results --ref data/test.response --target-lang en
fairseq-ext report .
