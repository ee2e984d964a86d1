#!/usr/bin/env bash
# Does weighting early tokens more help? See docs/results.md.
# shellcheck source=scripts/recipe.sh disable=SC2154
source "$(dirname "$0")/recipe.sh"
source "$scripts/recipe/tatoeba.sh"

option decay-factors LIST 0.5,1,2,4 0.5,2 "to compare with infinity, which is no decay"
start "Compare decay factors on Tatoeba, Chinese to English." "$@"

prepare_chinese
for factor in inf ${decay_factors//,/ }; do
    compare "decay-$factor" decay-inf data criterion.decay_factor="$factor"
done
results --ref data/test.en --target-lang en
fairseq-ext report .
