#!/usr/bin/env bash
# Times the kernels' variants, without JAX. The wheel must have been built with the tuner.
source "$(dirname "$0")/common.sh"
tuner=$site/jaxopt_kernels/tune
chmod +x "$tuner" || { echo "Build with -C cmake.define.JAXOPT_KERNELS_TUNER=ON." >&2 && exit 2; }

# The difference between the two sizes' times is free of any fixed cost.
part tune-large 300 "$tuner" $((1 << 29))
part tune-small 200 "$tuner" $((1 << 27))
exit "$status"
