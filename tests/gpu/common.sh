# Sourced by the commands beside it: see docs/cuda.md. Their arguments are WHEEL and FOLDER.
set -uo pipefail
[ $# = 2 ] || { echo "Usage: $0 WHEEL FOLDER_FOR_THE_RESULTS" >&2 && exit 2; }
wheel=$(realpath -e -- "$1") || exit 2
mkdir -p -- "$2" && results=$(realpath -- "$2") || exit 2
cd "$(dirname "$0")/../.." || exit 2

site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
python -m zipfile -e "$wheel" "$site" || exit 2
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH}
export XLA_PYTHON_CLIENT_PREALLOCATE=false # Several processes share the GPU.

status=0
# part NAME SECONDS COMMAND...: logs as it goes. A failure or a timeout does not stop later parts.
part() {
  timeout --kill-after=5 "$2" "${@:3}" 2>&1 | tee "$results/$1.log"
  local own=${PIPESTATUS[0]}
  echo "$1: exit status $own, at $SECONDS s" | tee -a "$results/summary.txt"
  [ "$own" = 0 ] || status=1
}

needs_a_gpu() {
  [ -n "${JK_REHEARSAL:-}" ] || python -c 'import jax; jax.devices("gpu")' || exit 2
}
