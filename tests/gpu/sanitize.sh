#!/usr/bin/env bash
# Runs each kind of kernel under each tool of compute-sanitizer, which must be on the PATH.
source "$(dirname "$0")/common.sh"
needs_a_gpu
command -v compute-sanitizer >/dev/null || { echo "compute-sanitizer is not on the PATH." >&2 && exit 2; }

# With an allocation for each array, the sanitizer sees an access past the end of one.
export XLA_PYTHON_CLIENT_ALLOCATOR=platform
for tool in memcheck synccheck racecheck initcheck; do
  watching=(compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no)
  # Only our kernels. But initcheck must see XLA's too, since they write what ours read.
  [ "$tool" = initcheck ] || watching+=(--kernel-name kns=2jk4cuda)
  [ -z "${JK_REHEARSAL:-}" ] || watching=() # Without a driver, it does not start the program.
  part "$tool" 125 "${watching[@]}" python -u tests/gpu/every_kernel.py
  # The sanitizer's status is 0 even if the program never ran.
  grep -q "sparse ran" "$results/$tool.log" || { echo "$tool: unfinished" && status=1; }
done
exit "$status"
