#!/usr/bin/env bash
# From parallel text to five translations of each test sentence, and their scores.
set -euo pipefail

usage() {
    cat <<'EOF'
usage: scripts/quickstart.sh [--source-lang L --target-lang L --train P [--valid P] [--test P]]
                             [--out FOLDER] [key=value ...]

Set up, prepare, train, translate with beam search and head sampling, score and report.
The same command resumes an interrupted run.

  P          a prefix (P.en and P.de) or one file of pairs; default: a small synthetic corpus
  --out      default: runs/quickstart, or runs/SOURCE-TARGET for your corpus
  key=value  Hydra overrides for training, such as time_budget_minutes=20
EOF
}
fail() { echo "quickstart: $*" >&2; exit 1; }
print_heading() { printf '\n== %s\n' "$*" >&2; }

source_lang='' target_lang='' train='' valid='' test='' out='' overrides=()
while (($#)); do
    case $1 in
    -h | --help) usage; exit ;;
    --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}"; continue ;;
    --source-lang | --target-lang | --train | --valid | --test | --out)
        [[ -n ${2-} && $2 != --* ]] || fail "$1 needs a value"
        name=${1#--}
        printf -v "${name//-/_}" %s "$2"
        shift
        ;;
    task.data=* | checkpoint.save_dir=*) fail "${1%%=*} is set by this script: use --out" ;;
    [!-]*=*) overrides+=("$1") ;;
    *) fail "unknown argument $1 (see --help)" ;;
    esac
    shift
done
if [[ -n $source_lang$target_lang$train$valid$test ]]; then
    [[ -n $source_lang && -n $target_lang && -n $train ]] ||
        fail "your own corpus needs --source-lang, --target-lang and --train"
fi

scripts=$(CDPATH='' cd "$(dirname "$0")" && pwd)
# shellcheck source=scripts/setup.sh
source "$scripts/setup.sh"

if [[ -n $train ]]; then
    config=auto out=${out:-runs/$source_lang-$target_lang}
else
    config=quickstart out=${out:-runs/quickstart}
fi
[[ $out == /* ]] || out=$PWD/$out
data=$out/data
mkdir -p "$out"

extra_references=()
if [[ $config == quickstart ]]; then
    print_heading "Writing a synthetic corpus: its scores say nothing about real languages"
    python "$scripts/synthetic_corpus.py" "$out/synthetic"
    source_lang=src target_lang=tgt
    train=$out/synthetic/train valid=$out/synthetic/valid test=$out/synthetic/test
    for file in "$test".ref*; do extra_references+=(--ref "$file"); done
fi

# Fingerprint the corpus, so that a rerun does not reuse a model that was trained on another.
fingerprint=$(
    echo "$source_lang $target_lang"
    for prefix in "$train" "$valid" "$test"; do
        for file in "$prefix" "$prefix.$source_lang"* "$prefix.$target_lang"*; do
            if [[ -n $prefix && -f $file ]]; then cksum <"$file"; fi
        done
        echo -
    done
)
if [[ ! -d $data ]]; then
    print_heading "Preparing $data"
    echo "$fingerprint" >"$out/corpus.cksum"
    fairseq-ext prepare --source-lang "$source_lang" --target-lang "$target_lang" \
        --train "$train" ${valid:+--valid "$valid"} ${test:+--test "$test"} --destdir "$data"
elif [[ $fingerprint != "$(cat "$out/corpus.cksum" 2>/dev/null)" ]]; then
    fail "$out contains a run on another corpus: choose a new --out, or delete that directory"
fi

print_heading "Training, with --config-name $config"
# The inner quotes are for Hydra, whose grammar gives a meaning to spaces and commas.
fairseq-hydra-train --config-name "$config" \
    "task.data='${data//\'/\\\'}'" "checkpoint.save_dir='${out//\'/\\\'}/checkpoints'" \
    ${overrides[@]+"${overrides[@]}"}
checkpoint=$out/checkpoints/checkpoint_best.pt
[[ -f $checkpoint ]] || checkpoint=$out/checkpoints/checkpoint_last.pt

# Without a test set that has references, the validation pairs are scored.
split=valid
[[ ! -f $data/test.$target_lang ]] || split="test"
print_heading "Translating the $split set"
cd "$out"
sources=data/$split.$source_lang references=data/$split.$target_lang
fairseq-ext translate data --path "$checkpoint" --beam 5 --nbest 5 <"$sources" >beam.txt
fairseq-ext translate data --path "$checkpoint" --sampling-heads --nbest 5 <"$sources" >heads.txt

print_heading "Examples"
for line in 1 2 3; do
    sed -n "${line}s/^/source     /p" "$sources"
    sed -n "${line}s/^/reference  /p" "$references"
    sed -n "$((5 * line - 4)),$((5 * line))s/^/heads      /p" heads.txt
    echo
done

print_heading "Scores"
fairseq-ext score --ref "$references" ${extra_references[@]+"${extra_references[@]}"} \
    --target-lang "$target_lang" --nbest 5 --baseline beam.txt heads.txt | tee scores.txt

print_heading "Report"
fairseq-ext report checkpoints --input "$sources" --ref "$references" \
    ${extra_references[@]+"${extra_references[@]}"}

print_heading "Done: everything is in $out. To translate more:"
printf 'source %q\n' "$scripts/setup.sh" >&2
printf 'fairseq-ext translate %q --path %q --sampling-heads --nbest 5\n' "$data" "$checkpoint" >&2
