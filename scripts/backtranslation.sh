#!/usr/bin/env bash
# Which decoding strategy gives the best back-translations? See docs/backtranslation.md.
# shellcheck source=scripts/recipe.sh disable=SC2154
source "$(dirname "$0")/recipe.sh"

option direction 'en-de|de-en' en-de en-de "of the model to improve"
option strategies beam,sampling,heads,mbr beam,sampling,heads,mbr beam,sampling "to compare with none"
option pairs N 5000 2000 "parallel pairs; 0 for all 29,000"
option captions N 10000 2000 "monolingual captions, of 58,000"
option nbest N 3 1 "sources for each caption; the parallel pairs are repeated as often"
option tag 'true|false' true true "tag the synthetic sources"
option vocab-size N 3000 1000 "joint subwords"
option updates N 3000 300 "on the parallel pairs, in each direction"
option further N 2400 150 "fine-tuning updates, with each strategy's data or none"
option sentences N 0 200 "validation and test sentences; 0 for all"
start "Compare back-translation by beam search, sampling, head sampling and diverse MBR on Multi30k." "$@"

src=${direction%-*} tgt=${direction#*-}
corpus multi30k/raw multi30k/mono
for lang in "$src" "$tgt"; do
    save "text/train.$lang" first "$pairs" "$data/multi30k/raw/train.$lang.gz"
    save "text/valid.$lang" first "$sentences" "$data/multi30k/raw/val.$lang.gz"
    save "text/test.$lang" first "$sentences" "$data/multi30k/raw/test_2016_flickr.$lang.gz"
done
# The last captions describe different images from the first pairs.
print_last_captions() { first 0 "$data"/multi30k/mono/train.[12]."$tgt".gz | tail -n "$captions"; }
save "text/mono.$tgt" print_last_captions
step prepare fairseq-ext prepare --source-lang "$src" --target-lang "$tgt" --vocab-size "$vocab_size" \
    --train text/train --valid text/valid --test text/test --keep-overlap --destdir data --overwrite

train_and_test() {
    train "$1" "$2" finetune checkpoint.finetune_from_model="$(best baseline)" optimization.lr=0.003 \
        optimization.max_update="$further" checkpoint.save_interval_updates=$(((further + 3) / 4))
    save "$1/test.$tgt" fairseq-ext translate "$2" --path "$(best "$1")" --input "data/test.$src"
}
train_with_backtranslation() {
    step "$1/backtranslate" fairseq-ext backtranslate data --path "$(best reverse)" \
        --input "text/mono.$tgt" --destdir "$1/data" --nbest "$nbest" --upsample-primary "$nbest" "${@:2}"
    train_and_test "$1" "$1/data"
}
register_system() { system "$1" "$1/test.$tgt" direction="$direction" pairs="$pairs" further="$further" "${@:2}"; }

meanwhile train baseline data scarce optimization.max_update="$updates"
meanwhile train reverse data scarce optimization.max_update="$updates" \
    task.source_lang="$tgt" task.target_lang="$src"
await

meanwhile train_and_test none data
register_system none
for name in ${strategies//,/ }; do
    case $name in
    beam) flags=(--beam 5) ;;
    sampling) flags=(--sampling) ;;
    heads) flags=(--sampling-heads) ;;
    mbr) flags=(--diverse-mbr) ;;
    esac
    if $tag; then flags+=(--tag); fi
    meanwhile train_with_backtranslation "$name" "${flags[@]}"
    register_system "$name" flags="${flags[*]}" captions="$captions" nbest="$nbest" --uses reverse/train
done
results --ref "data/test.$tgt" --target-lang "$tgt"
fairseq-ext report .
