#!/usr/bin/env bash
# Do a reversed source and attention help an LSTM? See docs/results.md.
# shellcheck source=scripts/recipe.sh disable=SC2154
source "$(dirname "$0")/recipe.sh"

all=reversed,attention,attention-reversed
option systems $all $all reversed,attention "to compare with the plain LSTM"
option max-words N 10 3 "in a sentence"
option epochs N 4 2 "of training"
start "Compare stacked LSTMs on Tatoeba, English to French, with greedy search." "$@"

corpus tatoeba/fra
# results/seq2seq was trained with the nine pairs that share a sentence with a held-out set.
step prepare fairseq-ext prepare --source-lang en --target-lang fr --train "$data/tatoeba/fra.txt.gz" \
    --max-words "$max_words" --test-size 1000 --vocab-size 4000 --keep-overlap --destdir data --overwrite

train_and_test() {
    train "$1" data lstm_seq2seq model.{en,de}coder_{embed_dim,hidden_size}=128 \
        dataset.max_tokens=1024 'optimization.lr=[0.01]' optimization.max_epoch="$epochs" \
        checkpoint.no_epoch_checkpoints=true "${@:2}"
    # results/seq2seq translates each line whole.
    save "$1/test.fr" fairseq-ext translate data --path "$(best "$1")" --input data/test.en \
        --beam 1 --no-split-sentences
}

for name in plain ${systems//,/ }; do
    settings=(model.reverse_source=false)
    [[ $name != *reversed ]] || settings=(model.reverse_source=true)
    [[ $name != attention* ]] || settings+=(model=lstm_attention model.encoder_bidirectional=false
        model.encoder_layers=2 model.decoder_layers=2 model.dropout=0.2)
    meanwhile train_and_test "$name" "${settings[@]}"
    system "$name" "$name/test.fr" "${settings[@]}"
done
results --ref data/test.fr --target-lang fr
fairseq-ext report .
