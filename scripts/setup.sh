#!/usr/bin/env bash
# Install the checkout into .venv, unless the active environment or .venv has everything already.
#
#   scripts/setup.sh           install
#   source scripts/setup.sh    install, and use the environment in this shell
#
# PYTHON names the interpreter for a new .venv. This file is sourced, so it sets no shell options.

_fairseq_ext_is_recent() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null; }

_fairseq_ext_find_python() {
    local python
    for python in ${PYTHON:+"$PYTHON"} python3.15 python3; do
        if _fairseq_ext_is_recent "$python"; then
            echo "$python"
            return
        fi
    done
    echo "setup: found no Python 3.15 or later; install it, or set PYTHON to its path" >&2
    return 1
}

_fairseq_ext_install() (
    root=$1 venv=$1/.venv
    is_complete() { "$venv/bin/python" "$root/scripts/environment.py" 2>/dev/null; }
    install() { "$venv/bin/python" -m pip install --disable-pip-version-check "$@"; }

    # A second setup waits here for the first, where the system has flock.
    if command -v flock >/dev/null; then flock 9; fi
    if [ ! -e "$venv/unfinished" ] && is_complete; then return; fi

    # An interrupted pip can leave half a package behind, so a first install starts over.
    # So does one whose Python is old or gone, or whose commands point to where the checkout was.
    if [ -e "$venv/unfinished" ] || ! _fairseq_ext_is_recent "$venv/bin/python" ||
        ! grep -qsF "$venv" "$venv/bin/activate"; then
        python=$(_fairseq_ext_find_python) || return
        python=$("$python" -c 'import sys; print(sys._base_executable)') || return
        echo "setup: installing into $venv, which takes a few minutes"
        rm -rf "$venv" && mkdir "$venv" && touch "$venv/unfinished" &&
            "$python" -m venv "$venv" &&
            install "torch==2.16.*" || return
    fi
    "$venv/bin/python" -c 'import pip' 2>/dev/null || "$venv/bin/python" -m ensurepip || return
    # With build isolation, compiling fairseq would download a second torch.
    install hatchling editables setuptools wheel cython numpy &&
        install --no-build-isolation --editable "${root}[dev]" &&
        "$venv/bin/python" "$root/scripts/environment.py" &&
        rm -f "$venv/unfinished"
) 9<"$1/scripts/setup.sh"

_fairseq_ext_setup() {
    local root
    root=$(CDPATH='' cd -- "$(dirname -- "$1")/.." >/dev/null && pwd -P) || return
    if [ ! -e "$root/.venv/unfinished" ] && python "$root/scripts/environment.py" 2>/dev/null; then
        return
    fi
    if ! _fairseq_ext_install "$root" >&2; then
        echo "setup: failed; fix the error above and run it again" >&2
        return 1
    fi
    # shellcheck source=/dev/null
    source "$root/.venv/bin/activate"
}

_fairseq_ext_setup "${BASH_SOURCE[0]:-$0}"
