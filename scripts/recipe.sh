# shellcheck shell=bash disable=SC2154
# The functions that recipes call. See docs/recipes.md, which has a complete example.
#
# recipe/engine.py parses the arguments and guards the output directory. Steps and jobs are run
# here, because their commands can be the recipe's own shell functions.

set -euo pipefail

scripts=$(CDPATH='' cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
recipe=$(basename "$0" .sh)
_option_fields=() _job_pids=() _system_arguments=() _has_results=''

fail() { echo "$recipe: error: $*" >&2; exit 1; }

# option NAME KIND DEFAULT QUICK_DEFAULT HELP
# Declares --NAME, which `start` assigns to $NAME (with _ for -). KIND is N for a non-negative
# integer, FOLDER or FILE for a path, a|b for one choice, a,b for a list of choices, or any other
# word for free text.
option() { _option_fields+=("$1" "$2" "$3" "$4" "$5"); }

# start DESCRIPTION "$@"
# Parses the arguments, sets $data, $quick (true or false) and $out, and changes directory to $out.
start() {
    local _assignments
    _assignments=$(_run_engine parse "$PWD" "$1" "${#_option_fields[@]}" \
        ${_option_fields[@]+"${_option_fields[@]}"} "${@:2}")
    eval "$_assignments"
    # shellcheck source=scripts/setup.sh
    command -v fairseq-ext >/dev/null || source "$scripts/setup.sh"

    mkdir -p "$out/steps"
    cd "$out"
    exec 9<steps
    _run_engine lock "$out" 9
    _run_engine record "$out" options "$_options_record" "other options"
}

# corpus NAME...
# Checks that $data/NAME is complete. Without --data, downloads it first.
corpus() {
    local name digest
    for name; do
        digest=$(python "$scripts/recipe/corpora.py" "$name" "$data" ${_download:+--download})
        _run_engine record "$out" "corpus-${name//\//-}" "$digest" "other files in $name"
    done
}

# step NAME COMMAND...
# Runs COMMAND unless it has succeeded before. After an interruption it runs again, so it must
# resume or overwrite its own output. The time of a step named SYSTEM/ANYTHING counts towards SYSTEM.
step() {
    local _record=$out/steps/$1 TIMEFORMAT='%R %U %S' _status _signal_status=0
    [[ ! -e $_record.done ]] || return 0
    printf '\n== %s\n' "$1" >&2
    mkdir -p "$(dirname "$_record")" "$(dirname "$1")"
    shift
    # Bash defers a trap until the command exits, so the command can save a checkpoint and its time
    # is recorded. The subshell inherits no trap, so it sets its own.
    trap _signal_status=130 INT
    trap _signal_status=143 TERM
    set +e
    { time { (set -e; trap 'exit 143' TERM; "$@" 2>&3 3>&-); }; } 3>&2 2>>"$_record.time"
    _status=$?
    set -e
    trap - INT TERM
    if ((_status == 0)); then
        : >"$_record.done"
        _status=$_signal_status
    fi
    ((_status == 0)) || { echo "$recipe: stopped; the same command resumes" >&2; exit "$_status"; }
}

# save FILE COMMAND...
# Runs a step that writes COMMAND's standard output to FILE atomically.
save() { step "$1" _write_atomically "$@"; }

# train NAME DATA CONFIG [key=value ...]
# Runs the step NAME/train, which writes NAME/checkpoints. The user's overrides take precedence.
train() {
    step "$1/train" fairseq-hydra-train --config-name "$3" "task.data='${2//\'/\\\'}'" \
        "checkpoint.save_dir='$1/checkpoints'" "${@:4}" ${overrides[@]+"${overrides[@]}"}
}

# meanwhile COMMAND...
# Runs COMMAND's steps as a background job, once fewer than --jobs are running.
meanwhile() {
    if ((jobs == 1)); then "$@"; return; fi
    _wait_for_job_count_below "$jobs"
    trap _wait_for_jobs_on_exit EXIT
    (
        trap - INT # Background commands of a script ignore SIGINT by default.
        _thread_count=$(($(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN) / jobs))
        export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((_thread_count ? _thread_count : 1))}
        "$@"
    ) &
    _job_pids+=($!)
}

# await
# Waits for all background jobs.
await() { _wait_for_job_count_below 1; }

# best NAME
# Prints the path of the checkpoint of NAME that has the best validation score.
best() { echo "$1/checkpoints/checkpoint_best.pt"; }

# first N FILE...
# Prints the first N lines of plain or gzipped files, or all lines if N is 0.
first() {
    local file
    for file in "${@:2}"; do gzip -dcf "$file" | awk 1; done | awk -v n="$1" 'n == 0 || NR <= n'
}

# system NAME FILE [key=value ...] [--against NAME] [--uses STEP]...
# Registers FILE, with M hypotheses for each sentence, for the next `results`; key=value are its
# settings. Its baseline is the first system, or --against. --uses adds the time of a shared step.
system() { _system_arguments+=(--system "$@"); }

# results --ref FILE [--target-lang LANG] [--tokenize NAME] [--lowercase] [--metrics LIST]
# Scores the systems, prints the tables, and writes results.json. A later call appends to that file.
results() {
    await
    printf '\n== results, also in %s\n' "$out/results.json" >&2
    python "$scripts/recipe/results.py" "$@" ${_has_results:+--append} \
        ${overrides[@]+"${overrides[@]/#/--override=}"} "${_system_arguments[@]}"
    _system_arguments=() _has_results=yes
}

# The engine runs before setup.sh too, so it cannot rely on the environment's `python`.
_run_engine() {
    local python
    python=$(command -v "${PYTHON:-python3.15}" || command -v python3) ||
        fail "found no Python 3.15 or later; install it, or set PYTHON to its path"
    "$python" -I -S "$scripts/recipe/engine.py" "$recipe" "$@"
}

# Returns when fewer than $1 jobs are running. Exits with the status of a job that has failed.
_wait_for_job_count_below() {
    local pid running_pids
    while :; do
        running_pids=()
        for pid in ${_job_pids[@]+"${_job_pids[@]}"}; do
            if kill -0 "$pid" 2>/dev/null; then running_pids+=("$pid"); else wait "$pid" || exit; fi
        done
        _job_pids=(${running_pids[@]+"${running_pids[@]}"})
        ((${#_job_pids[@]} >= $1)) || return 0
        sleep 0.2
    done
}

# Orphaned jobs would still be writing, and would hold the lock on $out against a resumed run.
_wait_for_jobs_on_exit() {
    local pid
    [[ -z $(jobs -pr) ]] || echo "$recipe: waiting for the jobs that are still running" >&2
    # Poll, because the signal that ends the recipe can interrupt `wait`.
    for pid in ${_job_pids[@]+"${_job_pids[@]}"}; do
        while kill -0 "$pid" 2>/dev/null; do sleep 0.1 || true; done
    done
}

_write_atomically() {
    "${@:2}" >"$1.partial"
    mv "$1.partial" "$1"
}
