#!/usr/bin/env bash
# What does each of `auto`'s techniques contribute on 5,000 pairs? See docs/results.md.
# shellcheck source=scripts/recipe.sh disable=SC2154
source "$(dirname "$0")/recipe.sh"

all=no-subword-dropout,one-direction,no-token-cutoff,no-rdrop,adam,concatenation
option variants $all $all adam "the changes to compare with auto, one at a time"
option pairs N 5000 1500 "Multi30k's first pairs"
option minutes N 20 1 "the time budget that auto plans for"
option seeds N 2 1 "runs of each system"
option sentences N 0 100 "validation and test sentences; 0 for all"
start "Train auto on a small part of Multi30k, and then without each of its techniques." "$@"

corpus multi30k/raw
for lang in en de; do
    save "text/train.$lang" first "$pairs" "$data/multi30k/raw/train.$lang.gz"
    save "text/valid.$lang" first "$sentences" "$data/multi30k/raw/val.$lang.gz"
    save "text/test.$lang" first "$sentences" "$data/multi30k/raw/test_2016_flickr.$lang.gz"
done
step prepare fairseq-ext prepare --source-lang en --target-lang de --train text/train \
    --valid text/valid --test text/test --destdir data --overwrite

# Every run gets the same choices and all of its updates, so that a variant differs in one respect.
print_choices() {
    fairseq-hydra-train --config-name auto task.data=data time_budget_minutes="$minutes" \
        ${overrides[@]+"${overrides[@]}"} --cfg job 2>&1 | sed -n '/with these overrides:$/{n;p;}'
}
save choices.txt print_choices
read -ra choices <choices.txt

# build NAME [key=value ...]
# Trains NAME, tunes its search on the validation set, and translates the test set.
build() {
    train "$1" data auto "${choices[@]}" optimization.stop_time_hours=0 "${@:2}"
    step "$1/export" fairseq-ext export data --path "$(best "$1")" --destdir "$1/model" --overwrite \
        --tune-generation --tune-metric bleu
    save "$1/test.de" fairseq-ext translate "$1/model" --input text/test.en
}

for ((seed = 1; seed <= seeds; seed++)); do
    for variant in auto ${variants//,/ }; do
        case $variant in
        auto) changes=() ;;
        no-subword-dropout) changes=(task.subword_dropout=0) ;;
        one-direction) changes=(task.bidirectional_fraction=0) ;;
        no-token-cutoff) changes=(criterion.token_cutoff=0) ;;
        no-rdrop) changes=(criterion.rdrop_alpha=0 criterion.token_cutoff=0) ;;
        adam) changes=(optimizer=adam optimization.lr=0.004) ;;
        concatenation) changes=(task.max_concatenated_pairs=2) ;;
        esac
        name=$variant/seed$seed
        meanwhile build "$name" common.seed=$seed ${changes[@]+"${changes[@]}"}
        against=()
        [[ $variant == auto ]] || against=(--against "auto/seed$seed")
        system "$name" "$name/test.de" row="$variant" column="seed $seed" ${against[@]+"${against[@]}"}
    done
done
results --ref text/test.de --target-lang de
python "$scripts/recipe/pivot_table.py" bleu chrf
