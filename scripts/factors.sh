#!/usr/bin/env bash
# Do group embeddings help an attention LSTM? See docs/results.md.
# shellcheck source=scripts/recipe.sh disable=SC2154
source "$(dirname "$0")/recipe.sh"
source "$scripts/recipe/tatoeba.sh"

all=pos,semantic,sentiment,all
option factors $all $all pos,all "to compare with none"
start "Compare source factors on Tatoeba, Chinese to English." "$@"

prepare_chinese
# --keep-overlap gives every system the same training pairs as `none`.
for name in ${factors//,/ }; do
    meanwhile step "prepare-$name" fairseq-ext prepare --source-lang zh --target-lang en \
        --train data/train --valid data/valid --test data/test --vocab-from data --keep-overlap \
        --factors "${name/#all/pos,semantic,sentiment}" --destdir "data-$name" --overwrite
done
await

compare none none data
for name in ${factors//,/ }; do compare "$name" none "data-$name"; done
results --ref data/test.en --target-lang en
fairseq-ext report .
