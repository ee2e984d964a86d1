#!/usr/bin/env bash
# What does an attention GRU score on Multi30k? See docs/results.md.
# shellcheck source=scripts/recipe.sh disable=SC2154
source "$(dirname "$0")/recipe.sh"
source "$scripts/recipe/multi30k.sh"

option systems tutorial,small,quick,cpu,ours tutorial,small,cpu small,cpu \
    "the tutorial's settings for 6 epochs, nmtpy's for 20, and ours by cost"
start "Compare recipes for the attention GRU on Multi30k, English to German." "$@"

copy_multi30k
for name in ${systems//,/ }; do
    case $name in
    # The published recipes are truncated, each to about an hour and a half of one core.
    tutorial) meanwhile build tutorial gru_attention_tutorial 0 --unit word --separate-vocab \
        optimization.max_epoch=6 ;;
    small) meanwhile build small gru_attention_small 0 --vocab-size 10000 optimization.max_epoch=20 ;;
    quick) meanwhile build quick gru_attention_quick 5 ;;
    cpu) meanwhile build cpu gru_attention_cpu 0 --vocab-size 5000 ;;
    ours) meanwhile build ours gru_attention 0 --vocab-size 5000 ;;
    esac
done
await

for year in 2016 2017; do
    for name in ${systems//,/ }; do
        test_on $year "$name" greedy --beam 1
        test_on $year "$name" beam --beam 5
    done
    results --ref text/test$year.de --tokenize none
done
fairseq-ext report .
