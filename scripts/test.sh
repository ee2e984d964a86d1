#!/usr/bin/env bash
# Set up, then run the tests. Arguments go to pytest, with paths relative to the checkout.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/setup.sh

exec python -m pytest -n 2 --dist worksteal "$@"
