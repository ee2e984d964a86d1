#!/usr/bin/env bash
# Does a discriminator improve a trained translation model? See docs/reinforcement.md.
# shellcheck source=scripts/recipe.sh disable=SC2154
source "$(dirname "$0")/recipe.sh"
source "$scripts/recipe/scarce.sh"

all=lstm,reconstructor,transformer
option generators $all $all transformer "the generators to fine-tune"
all=trained-on,minimum-risk,cnn,lstm,cnn-mono,lstm-mono
option methods $all $all trained-on,cnn "two controls, and two discriminators without and with monolingual sources"
option further N 300 40 "generator updates, for each method"
start "Fine-tune translation models against a CNN or an LSTM discriminator, with little parallel text." "$@"

prepare_scarce
has_generator() { [[ ,$generators, == *",$1,"* ]]; }
dimensions=(model.{en,de}coder_{embed_dim,hidden_size}=128) # the Transformer's dimension
train_rnn_baselines() {
    from_scratch start model=lstm_attention "${dimensions[@]}" optimization.clip_norm=1
    # Both are fine-tuned identically, so that they differ only in the reconstructor.
    local finetuning=(start data finetune $((updates / 4)) optimization.lr=0.002)
    if has_generator lstm; then improve lstm/baseline "${finetuning[@]}"; fi
    if has_generator reconstructor; then
        improve reconstructor/baseline "${finetuning[@]}" model=lstm_reconstructor "${dimensions[@]}"
    fi
}
if has_generator lstm || has_generator reconstructor; then meanwhile train_rnn_baselines; fi
if has_generator transformer; then meanwhile from_scratch transformer/baseline; fi
await

for generator in ${generators//,/ }; do
    baseline=$generator/baseline
    meanwhile test_best "$baseline"
    enter "$baseline" generator="$generator"
    for method in ${methods//,/ }; do
        name=$generator/$method against=$generator/trained-on
        [[ $method != trained-on && $methods == *trained-on* ]] || against=$baseline
        case $method in
        # A generator update and a discriminator update take as long as four likelihood updates.
        trained-on) meanwhile improve "$name" "$baseline" data finetune $((4 * further + pretraining)) ;;
        minimum-risk) meanwhile improve "$name" "$baseline" data minimum_risk "$further" ;;
        *-mono)
            meanwhile adversarially "$name" "$baseline" adversarial task.discriminator="${method%-mono}" \
                task.monolingual_sources=true
            ;;
        *) meanwhile adversarially "$name" "$baseline" adversarial task.discriminator="$method" ;;
        esac
        enter "$name" generator="$generator" method="$method" --against "$against"
    done
done
results --ref "data/test.$tgt" --target-lang "$tgt"
fairseq-ext report .
