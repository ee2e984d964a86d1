# shellcheck shell=bash disable=SC2154
# The low-resource setting of adversarial.sh and dual.sh. Source it after recipe.sh, before `start`.

option corpus 'multi30k|mongolian' multi30k multi30k "English to German, or Mongolian to Chinese"
option pairs N 5000 1500 "Multi30k's parallel pairs"
option vocab-size N 3000 1000 "joint subwords"
option updates N 3000 300 "for each model that is trained from scratch"
option pretraining N 300 10 "maximum updates of discriminator pretraining"
option sentences N 0 100 "Multi30k's validation and test sentences; 0 for all"

# Sets $src and $tgt, and writes the directory `data`, with monolingual text for both languages.
prepare_scarce() {
    "_split_$corpus"
    # The recorded results use Multi30k's first pairs as published, overlap included.
    step prepare fairseq-ext prepare --source-lang "$src" --target-lang "$tgt" --keep-overlap \
        --train text/train --valid text/valid --test text/test --vocab-size "$vocab_size" \
        --source-mono "text/mono.$src" --target-mono "text/mono.$tgt" --destdir data --overwrite
}

_split_multi30k() {
    src=en tgt=de
    corpus multi30k/raw multi30k/mono
    for lang in en de; do
        save "text/train.$lang" first "$pairs" "$data/multi30k/raw/train.$lang.gz"
        save "text/valid.$lang" first "$sentences" "$data/multi30k/raw/val.$lang.gz"
        save "text/test.$lang" first "$sentences" "$data/multi30k/raw/test_2016_flickr.$lang.gz"
        save "text/mono.$lang" first 0 "$data"/multi30k/mono/train.[12]."$lang".gz
    done
}

# The splits that `prepare` holds out share no sentence with each other or with the rest. The first
# call gives the validation and test sets, and the second a monolingual corpus for each language.
_split_mongolian() {
    src=mn tgt=zh
    corpus mongolian
    local split=(fairseq-ext prepare --source-lang mn --target-lang zh --unit char --overwrite
        --keep-overlap)
    step text/hold-out "${split[@]}" --train "$data/mongolian/libreoffice" --drop-duplicates \
        --valid-size 500 --test-size 1000 --destdir text/held
    step text/divide "${split[@]}" --train text/held/train \
        --valid-size 3500 --test-size 3500 --destdir text/parts
    cp text/held/{valid,test}.{mn,zh} text/parts/train.{mn,zh} text/
    cp text/parts/valid.mn text/mono.mn
    cp text/parts/test.zh text/mono.zh
}

# from_scratch NAME [key=value ...]
# Trains NAME from a random initialization.
from_scratch() { train "$1" data scarce optimization.max_update="$updates" "${@:2}"; }

# improve NAME START DATA CONFIG UPDATES [key=value ...]
# Fine-tunes START's best checkpoint for UPDATES, with eight validations, and translates the test set.
improve() {
    train "$1" "$3" "$4" checkpoint.finetune_from_model="$(best "$2")" \
        optimization.max_update="$5" checkpoint.save_interval_updates=$((($5 + 7) / 8)) "${@:6}"
    test_best "$1"
}

# adversarially NAME START CONFIG [key=value ...]
# Fine-tunes START for $further generator updates, which alternate with discriminator updates.
adversarially() {
    improve "$1" "$2" data "$3" $((pretraining + 2 * further)) \
        task.discriminator_pretraining="$pretraining" "${@:4}"
}

# test_best NAME
# Translates the test set with NAME's best checkpoint.
test_best() {
    # The recorded results translate each line whole.
    save "$1/test.$tgt" fairseq-ext translate data --path "$(best "$1")" --input "data/test.$src" \
        --no-split-sentences
}

# enter NAME [arguments of `system`]
# Registers NAME's test translations as a system.
enter() { system "$1" "$1/test.$tgt" corpus="$corpus" "${@:2}"; }
