#!/usr/bin/env bash
# Which decoding strategy gives several good and different translations? See docs/diversity.md.
# shellcheck source=scripts/recipe.sh disable=SC2154
source "$(dirname "$0")/recipe.sh"

option model FOLDER "" "" "a model directory (default: train one on Multi30k, English to German)"
option source FILE "" "" "your own test sentences (default: Multi30k's test2016, in English)"
option reference FILE "" "" "their translations"
option sentences N 0 200 "test sentences; 0 for all"
option nbest N 5 5 "translations of each sentence"
option pairs N 0 4000 "training pairs, without --model; 0 for all"
start "Sweep every decoding strategy's parameter, and plot quality against diversity." "$@"

((nbest >= 2)) || fail "--nbest must be at least 2 for translations to differ"
[[ ${source:+set} == "${reference:+set}" ]] || fail "pass both --source and --reference, or neither"
[[ -n $model && -n $source ]] || corpus multi30k/raw
raw=$data/multi30k/raw

if [[ -z $model ]]; then
    config=transformer_quick vocab_size=8000
    if $quick; then config=quickstart vocab_size=1000; fi
    for lang in en de; do
        save "text/train.$lang" first "$pairs" "$raw/train.$lang.gz"
        save "text/valid.$lang" first "$sentences" "$raw/val.$lang.gz"
    done
    step prepare fairseq-ext prepare --source-lang en --target-lang de --vocab-size "$vocab_size" \
        --train text/train --valid text/valid --keep-overlap --destdir data --overwrite
    train training data "$config"
    step export fairseq-ext export data --path training/checkpoints --destdir model --overwrite
    model=model
fi

save text/source first "$sentences" "${source:-$raw/test_2016_flickr.en.gz}"
save text/reference first "$sentences" "${reference:-$raw/test_2016_flickr.de.gz}"
save systems.txt python "$scripts/diversity/sweep.py" "$model" text/source text/reference \
    --nbest "$nbest" --quick "$quick"
while read -ra words; do system "${words[@]}"; done <systems.txt
results --ref text/reference --input text/source
python "$scripts/diversity/report.py" text/source text/reference
