#!/bin/sh
# Runs a command on the lavapipe and the validation layer that `make mesa26` installs.
set -eu
prefix=$(cd "$(dirname "$0")/.." && pwd)/.tools/mesa26
[ -d "$prefix" ] || { echo "Run 'make mesa26' first." >&2; exit 1; }
VK_ICD_FILENAMES=$(echo "$prefix"/share/vulkan/icd.d/lvp_icd.*.json)
export VK_ICD_FILENAMES
export VK_LAYER_PATH="$prefix/share/vulkan/explicit_layer.d"
# NumPy would load the system's older C++ library first, and the layer would then fail to load.
export LD_PRELOAD="$prefix/lib/libstdc++.so.6"
exec "$@"
