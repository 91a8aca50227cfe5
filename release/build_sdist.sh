#!/usr/bin/env bash
# Builds the source distribution. Usage: release/build_sdist.sh [FOLDER]
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

python3 -m venv "$work/tools"
"$work/tools/bin/pip" install -q build
"$work/tools/bin/python" -m build --sdist --outdir "${1:-$checkout/dist}" "$checkout"
