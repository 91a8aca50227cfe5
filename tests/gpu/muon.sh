#!/usr/bin/env bash
# Muon's benchmark, and then its tests, whose products and rounding differ on a GPU.
source "$(dirname "$0")/common.sh"
needs_a_gpu

part muon 300 python -u -m benchmarks muon --rounds 5 --output "$results/muon"
part tests 220 python -m pytest -v -n "$(($(nproc) < 8 ? $(nproc) : 8))" -m "not (h100 or emulated)" \
  tests/muon/test_muon_values.py
exit "$status"
