#!/usr/bin/env bash
# Holds the kernels to equal bits on other processors, and runs them under the sanitizers.
# Needs an x86-64 machine with cmake, ninja, qemu-user and g++-aarch64-linux-gnu.
set -euo pipefail
source=$(dirname "$(realpath "$0")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

build() {
  cmake -S "$source" -B "$work/$1" -G Ninja -DJAXOPT_KERNELS_WERROR=ON "${@:2}" >/dev/null
  cmake --build "$work/$1" -- --quiet
}

build native -DCMAKE_BUILD_TYPE=Release
build arm -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_EXE_LINKER_FLAGS=-static
build sanitized -DSTAND_INS=ON \
  -DCMAKE_CXX_FLAGS="-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"

# The linker may share a weak symbol between instruction sets, which ends in SIGILL.
if find "$work/native" "$work/sanitized" -name kernels.cc.o -exec nm -C {} + | grep -E ' [WVu] '; then
  echo "The kernels define the weak symbols above." >&2
  exit 1
fi

# A compiler may drop prefetches, which changes no result. Each loop has at least two streams.
find "$work/native" -path '*kernels_avx2*' -name kernels.cc.o -exec objdump -dC {} + | awk '
  /^[0-9a-f]+ </ { name = $0; if (/step_(pairs|precisely|rows_of_width)</ && !/lambda|cold/) seen[name] = 0 }
  /prefetch/ && name in seen { seen[name]++ }
  END {
    for (name in seen) if (seen[name] < 2) { print "Too few prefetches in " name; failed = 1 }
    exit failed || !length(seen)
  }'

{
  "$work/native/digest" | sed 's/$/ native/'
  "$work/sanitized/digest" | sed 's/$/ sanitized/'
  qemu-x86_64 -cpu core2duo "$work/native/digest" | sed 's/$/ core2duo/'
  qemu-aarch64 "$work/arm/digest" | sed 's/$/ aarch64/'
} | tee "$work/digests"

grep -q 'neon aarch64' "$work/digests"
grep -q 'cuda_on_host sanitized' "$work/digests"
if [ "$(cut -d' ' -f1 "$work/digests" | sort -u | wc -l)" != 1 ]; then
  echo "The digests differ." >&2
  exit 1
fi
