#!/usr/bin/env bash
# Builds the release wheel from this checkout: abi3, manylinux_2_28, with every CPU and CUDA kernel.
# Usage: release/build_wheel.sh [FOLDER]. It needs only micromamba, and takes about 7 core-minutes.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
output=$(realpath -m "${1:-$checkout/dist}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
command -v micromamba >/dev/null || { echo "This needs micromamba on the PATH." >&2 && exit 1; }

machine=$(uname -m)
subdir=linux-${machine/x86_64/64}
# A compiler that sees only glibc 2.28, and the oldest Python whose stable ABI nanobind can use.
micromamba create -q -y -p "$work/tools" -c conda-forge --override-channels \
  python=3.12 pip "gxx_impl_$subdir=13" "sysroot_$subdir=2.28"
export PATH=$work/tools/bin:$PATH
pip install -q auditwheel patchelf

# The systems of that age have an older C++ library than this compiler's, so each module holds its
# own copy, hidden from the other modules in the process.
export CXX=$machine-conda-linux-gnu-g++
export CUDAHOSTCXX=$CXX LDFLAGS="-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL"
env -u CUDAARCHS -u CXXFLAGS -u CUDAFLAGS JAXOPT_KERNELS_CUDA=pip \
  pip wheel -q --no-deps --no-cache-dir "$checkout" -w "$work/built"

# It refuses a wheel that needs a newer system, and would copy in any library that the wheel needs.
auditwheel repair --only-plat --plat "manylinux_2_28_$machine" -w "$work/repaired" "$work"/built/*.whl
if python -m zipfile -l "$work"/repaired/*.whl | grep '\.libs/.'; then
  echo "The modules must need no library but the C library and the GPU's driver." >&2 && exit 1
fi
auditwheel show "$work"/repaired/*.whl
mkdir -p "$output"
cp -v "$work"/repaired/*.whl "$output"
