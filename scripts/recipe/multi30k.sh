# shellcheck shell=bash disable=SC2154
# Multi30k as published, for gru.sh and transformer.sh. Source it after recipe.sh, before `start`.

option pairs N 0 2000 "training pairs; 0 for all 29,000"
option sentences N 0 100 "validation and test sentences; 0 for all"

# Writes the lowercased and tokenized text.
copy_multi30k() {
    corpus multi30k/tok
    local lang tok=$data/multi30k/tok
    for lang in en de; do
        save "text/train.$lang" first "$pairs" "$tok/train.lc.norm.tok.$lang.gz"
        save "text/valid.$lang" first "$sentences" "$tok/val.lc.norm.tok.$lang.gz"
        save "text/test2016.$lang" first "$sentences" "$tok/test_2016_flickr.lc.norm.tok.$lang.gz"
        save "text/test2017.$lang" first "$sentences" "$tok/test_2017_flickr.lc.norm.tok.$lang.gz"
    done
}

# build NAME CONFIG AVERAGED [prepare flags] [key=value ...]
# Writes NAME/model: the average of the last AVERAGED epochs, or if that is 0 the best epoch.
build() {
    local word flags=() settings=(task.eval_tokenized_bleu=true) average=()
    for word in "${@:4}"; do
        if [[ $word == [!-]*=* ]]; then settings+=("$word"); else flags+=("$word"); fi
    done
    if $quick; then settings+=(optimization.max_epoch=2); elif (($3)); then average=(--average-last "$3"); fi
    # Published scores use all 29,000 pairs, of which two share a sentence with the validation set.
    step "$1/prepare" fairseq-ext prepare --source-lang en --target-lang de --keep-overlap \
        --train text/train --valid text/valid --destdir "$1/data" --overwrite ${flags[@]+"${flags[@]}"}
    train "$1" "$1/data" "$2" "${settings[@]}"
    step "$1/export" fairseq-ext export "$1/data" --path "$1/checkpoints" --destdir "$1/model" \
        --overwrite ${average[@]+"${average[@]}"}
}

# test_on YEAR NAME SEARCH [translate flags]
# Translates YEAR's test set with NAME/model, and registers the system NAME/SEARCH-YEAR.
test_on() {
    local name=$2/$3-$1
    # The recorded results translate each line whole.
    meanwhile save "$name/test.de" fairseq-ext translate "$2/model" --input "text/test$1.en" \
        --no-split-sentences "${@:4}"
    system "$name" "$name/test.de" test="test$1" flags="${*:4}" --uses "$2/train"
}
