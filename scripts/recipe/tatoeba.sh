# shellcheck shell=bash disable=SC2154
# The Chinese-English setting of factors.sh and decay.sh. Source it after recipe.sh, before `start`.

option seeds N 3 1 "runs of each system"
option epochs N 10 2 "of training"
option pairs N 0 8000 "the shortest pairs; 0 for all 29,155"

# Writes the directory `data`, of sentences under 12 words.
prepare_chinese() {
    corpus tatoeba/cmn
    save text/cmn.txt first "$pairs" "$data/tatoeba/cmn.txt.gz"
    # The recorded results were trained with the one pair that shares a sentence with the test set.
    step prepare fairseq-ext prepare --source-lang zh --target-lang en --train text/cmn.txt \
        --columns 2,1 --max-words 11 --test-size 1000 --separate-vocab --vocab-size 4000 \
        --keep-overlap --destdir data --overwrite
}

# compare NAME BASELINE DATA [key=value ...]
# Trains the attention LSTM once for each seed, and compares it with BASELINE's run of that seed.
compare() {
    local seed against
    for ((seed = 1; seed <= seeds; seed++)); do
        meanwhile _train_and_test "$1/seed$seed" "$3" common.seed="$seed" "${@:4}"
        against=()
        [[ $1 == "$2" ]] || against=(--against "$2/seed$seed")
        system "$1/seed$seed" "$1/seed$seed/test.en" seed="$seed" "${@:4}" ${against[@]+"${against[@]}"}
    done
}

# Batches of about 50 sentences, near the paper's 40, converge in far fewer epochs than large ones.
_train_and_test() {
    train "$1" "$2" lstm_decayed model=lstm_attention_small dataset.max_tokens=512 \
        'optimization.lr=[0.01]' optimization.max_epoch="$epochs" \
        checkpoint.no_epoch_checkpoints=true "${@:3}"
    # The recorded results translate each line whole.
    save "$1/test.en" fairseq-ext translate "$2" --path "$(best "$1")" --input data/test.zh \
        --no-split-sentences
}
