#!/usr/bin/env bash
# The benchmarks, and then the tests that only a GPU can settle.
source "$(dirname "$0")/common.sh"
needs_a_gpu

suite() { part "$1" "$2" python -u -m benchmarks "$1" --rounds 5 --output "$results/$1"; }
suite gpu 100
suite precision 80
suite sparse 30
suite tables 40
suite small 45
suite train 75
part tests 120 python -m pytest -v -n "$(($(nproc) < 8 ? $(nproc) : 8))" -m "gpu and not emulated"
[ -n "${JK_REHEARSAL:-}" ] || suite offload 35
exit "$status"
