#!/usr/bin/env bash
# What does a Transformer score on Multi30k? See docs/results.md.
# shellcheck source=scripts/recipe.sh disable=SC2154
source "$(dirname "$0")/recipe.sh"
source "$scripts/recipe/multi30k.sh"

option systems reference,quick,cpu,ours reference,quick,cpu reference,cpu \
    "Transformer-Tiny's recipe, and ours by cost; the last is for a GPU"
start "Compare Transformer-Tiny's recipe with ours on Multi30k, English to German." "$@"

copy_multi30k
for name in ${systems//,/ }; do
    case $name in
    reference) meanwhile build reference transformer_tiny 10 --vocab-size 10000 ;;
    quick) meanwhile build quick transformer_quick 5 ;;
    cpu) meanwhile build cpu transformer_cpu 0 --vocab-size 5000 ;;
    ours) meanwhile build ours transformer 10 ;;
    esac
done
await

for year in 2016 2017; do
    for name in ${systems//,/ }; do test_on $year "$name" beam --beam 5; done
    results --ref text/test$year.de --tokenize none
done
fairseq-ext report .
