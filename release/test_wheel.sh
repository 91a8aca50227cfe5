#!/usr/bin/env bash
# Tries a release wheel as a new user would, with no compiler on the PATH: on the oldest Python and
# JAX that it serves, and on the newest of both. Usage: release/test_wheel.sh WHEEL
set -euo pipefail
wheel=$(realpath "${1:?Usage: release/test_wheel.sh WHEEL}")
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# From a copy, since in the checkout the package's sources would hide the installed ones.
cp -r "$checkout/examples" "$work"
cd "$work"
unset PYTHONPATH
export TQDM_DISABLE=1

try() {
  local python=$1 jax=$2 began
  rm -rf "$work/python"
  micromamba create -q -y -p "$work/python" -c conda-forge --override-channels "$python" pip
  (
    PATH=$work/python/bin
    if command -v cc c++ gcc g++ clang nvcc; then echo "That is a compiler." >&2 && exit 1; fi
    pip install -q --only-binary :all: "$jax" optax flax tqdm
    began=$SECONDS
    pip install -q --only-binary :all: "$wheel"
    printf '\n== %s, %s: installed in %d s\n' "$(python -V)" "$jax" $((SECONDS - began))
    python -c 'from jaxopt_kernels._xla.native import cuda; print("For GPUs:", cuda.ARCHITECTURES)'
    python -m jaxopt_kernels --check
    python examples/train_lm.py --steps 100 >losses.txt
    python -c '
import re
print(text := open("losses.txt").read())
ours, optax = map(float, re.findall(r"^(?:jaxopt_kernels|optax) +([\d.]+)", text, re.M))
assert abs(ours - optax) < 0.01 and ours < 6, (ours, optax)'
  )
}

try python=3.12 jax==0.10.2
try "python>=3.14" jax
