#!/usr/bin/env bash
# Do dual learning and Dual-GAN make use of monolingual text? See docs/reinforcement.md.
# shellcheck source=scripts/recipe.sh disable=SC2154
source "$(dirname "$0")/recipe.sh"
source "$scripts/recipe/scarce.sh"

all=minimum-risk,backtranslation,gan,dual,dual-gan
option methods $all $all dual "to compare with the fine-tuned baseline"
option further N 1200 40 "generator updates, for each method"
start "Improve a pair of translation models with monolingual text, with little parallel text." "$@"

prepare_scarce
meanwhile from_scratch baseline
meanwhile from_scratch reverse task.source_lang="$tgt" task.target_lang="$src"
for lang in "$src" "$tgt"; do
    meanwhile train "lm-$lang" "data/mono.$lang" language_model optimization.max_update="$updates"
done
await

# Match the training time: one dual-learning update takes as long as nine likelihood updates.
likelihood_updates=$((9 * further))
dual_models=(task.reverse_model="$(best reverse)" task.source_lm="$(best "lm-$src")" task.target_lm="$(best "lm-$tgt")")
train_with_backtranslation() {
    step backtranslation/text fairseq-ext backtranslate data --path "$(best reverse)" \
        --input "text/mono.$tgt" --destdir backtranslation/data --tag --upsample-primary 4
    improve backtranslation baseline backtranslation/data finetune "$likelihood_updates" optimization.lr=0.003
}

meanwhile test_best baseline
enter baseline
meanwhile improve trained-on baseline data finetune "$likelihood_updates"
enter trained-on
for method in ${methods//,/ }; do
    case $method in
    minimum-risk) meanwhile improve "$method" baseline data minimum_risk "$further" ;;
    backtranslation) meanwhile train_with_backtranslation ;;
    gan) meanwhile adversarially "$method" baseline adversarial ;;
    dual) meanwhile improve "$method" baseline data dual "$further" "${dual_models[@]}" ;;
    dual-gan) meanwhile adversarially "$method" baseline dual_gan "${dual_models[@]}" ;;
    esac
    enter "$method" --against trained-on
done
results --ref "data/test.$tgt" --target-lang "$tgt"
fairseq-ext report .
