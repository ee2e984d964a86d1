#!/usr/bin/env bash
# What does one multilingual `auto` model score on AmericasNLP 2021? See docs/results.md.
# shellcheck source=scripts/recipe.sh disable=SC2154
source "$(dirname "$0")/recipe.sh"

all=aym,bzd,cni,gn,hch,nah,oto,shp,tar
option languages $all $all bzd,hch "the target languages"
option minutes N 240 1 "time budget of training"
option vocab-size N 4000 1000 "joint subwords"
option sentences N 0 40 "validation and test sentences of each language; 0 for all"
start "Translate Spanish into nine languages of the Americas, from the official training data alone." "$@"

corpus americasnlp
# select_scored_lines FILE REFERENCE
# Prints the lines of FILE whose line in REFERENCE is not blank, as the official scorer counts them.
select_scored_lines() {
    awk 'NR == FNR { is_scored[FNR] = $0 ~ /[^ \t\r]/; next } is_scored[FNR]' "$2" "$1" |
        first "$sentences" -
}
corpora=() dev_sets=() test_sets=()
for lang in ${languages//,/ }; do
    reference=("$data"/americasnlp/data/*/dev."$lang")
    directory=${reference[0]%/*} test=$data/americasnlp/test_data/test
    for side in es "$lang"; do
        save "text/$lang/dev.$side" select_scored_lines "$directory/dev.$side" "$directory/dev.$lang"
        save "text/$lang/test.$side" select_scored_lines "$test.$side" "$test.$lang"
    done
    corpora+=("$directory/train") dev_sets+=("text/$lang/dev") test_sets+=("text/$lang/test")
done

# Nearly half of the Guarani pairs are repeats, and some Nahuatl lines are whole pages.
step model/prepare fairseq-ext prepare --source-lang es --target-lang "$languages" \
    --train "${corpora[@]}" --valid "${dev_sets[@]}" --test "${test_sets[@]}" --drop-duplicates \
    --max-words 150 --vocab-size "$vocab_size" --destdir data --overwrite
train model data auto time_budget_minutes="$minutes"
step model/export fairseq-ext export data --path "$(best model)" --destdir model/tuned --overwrite \
    --tune-generation --tune-metric chrf

for split in dev test; do
    for lang in ${languages//,/ }; do
        input=(--target-lang "$lang" --input "text/$lang/$split.es")
        meanwhile save "$split/$lang/beam.txt" fairseq-ext translate data --path "$(best model)" "${input[@]}"
        meanwhile save "$split/$lang/tuned.txt" fairseq-ext translate model/tuned "${input[@]}"
        for search in beam tuned; do
            system "$split/$lang/$search" "$split/$lang/$search.txt" row="$split $search" \
                column="$lang" --uses model/train
        done
        results --ref "text/$lang/$split.$lang" --target-lang "$lang" >"$split/$lang/scores.txt"
    done
done
python "$scripts/recipe/pivot_table.py" chrf length_ratio
