#!/usr/bin/env bash
# Holds the kernels to equal bits on other processors, and runs the native code under the sanitizers.
# Needs an x86-64 machine with jaxlib, cmake, ninja, qemu-user and g++-aarch64-linux-gnu.
#
# Usage: check.sh BUILD_FOLDER, the `build-dir` of a `pip install`, whose kernels it checks too.
set -euo pipefail
release=$(realpath "$1")
source=$(dirname "$(realpath "$0")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
jaxlib=$(python -c 'import jaxlib; print(jaxlib.__path__[0])')

build() {
  cmake -S "$source" -B "$work/$1" -G Ninja -DJAXOPT_KERNELS_WERROR=ON "${@:3}" >/dev/null
  cmake --build "$work/$1" --target $2 --parallel "$(nproc)" -- --quiet
}

# Sixteen lanes are sanitized with the widest set that this CPU runs, or else with a stand-in.
wide=generic16
for name in avx512vl:avx512 avx512_bf16:avx512_bf16; do
  if grep -qw "${name%:*}" /proc/cpuinfo; then wide=${name#*:}; fi
done
# Calls in place of inline checks nearly halve the time to compile.
address="-fsanitize=address,undefined -fno-sanitize-recover=all"
address+=" --param asan-instrumentation-with-call-threshold=0"

build address "digest handlers" -DJAXLIB_DIR="$jaxlib" -DJK_VECTOR_SETS="avx2;$wide" \
  -DCUDA_ON_HOST=ON -DCMAKE_CXX_FLAGS="-O1 $address"
build thread "digest handlers tune" -DJAXLIB_DIR="$jaxlib" -DJK_VECTOR_SETS= -DCUDA_ON_HOST=ON \
  -DCMAKE_CXX_FLAGS="-O1 -fsanitize=thread"
build arm digest -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux \
  -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
  -DCMAKE_EXE_LINKER_FLAGS=-static
c++ -std=c++17 -O2 -I"$source/../../cpp" "$source/digest.cc" "$release/libcpu_kernels.a" -o "$work/digest"

# The linker may share a weak symbol between instruction sets, which ends in SIGILL.
if find "$release" "$work/address" -name kernels.cc.o -exec nm -C {} + | grep -E ' [WVu] '; then
  echo "The kernels define the weak symbols above." >&2
  exit 1
fi

# A compiler may drop prefetches, which changes no result. Each loop has at least two streams.
find "$release" -path '*kernels_avx2*' -name kernels.cc.o -exec objdump -dC {} + | awk '
  /^[0-9a-f]+ </ { name = $0; if (/step_(pairs|precisely|rows_as)</ && !/lambda|cold/) seen[name] = 0 }
  /prefetch/ && name in seen { seen[name]++ }
  END {
    for (name in seen) if (seen[name] < 2) { print "Too few prefetches in " name; failed = 1 }
    exit failed || !length(seen)
  }'

"$work/address/handlers" "$work/scratch"
# An older ThreadSanitizer cannot start under the address randomization of a newer kernel.
setarch -R "$work/thread/handlers" "$work/scratch"
setarch -R "$work/thread/digest"
setarch -R "$work/thread/tune" 512 >/dev/null

{
  "$work/digest" | sed 's/$/ release/'
  "$work/address/digest" | sed 's/$/ sanitized/'
  qemu-x86_64 -cpu core2duo "$work/digest" | sed 's/$/ core2duo/'
  qemu-aarch64 "$work/arm/digest" | sed 's/$/ aarch64/'
} | tee "$work/digests"

for wanted in 'neon aarch64' 'cuda_on_host sanitized' "$wide sanitized"; do
  grep -q "$wanted" "$work/digests"
done
if [ "$(cut -d' ' -f1 "$work/digests" | sort -u | wc -l)" != 1 ]; then
  echo "The digests differ." >&2
  exit 1
fi
