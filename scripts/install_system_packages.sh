#!/bin/sh
# Installs what the demo and the tests need on Debian and Ubuntu. Elsewhere, prints the line to run.
set -eu
python=${1:-python3}

if ! command -v apt-get >/dev/null; then
    command -v spirv-val >/dev/null && exit 0
    if command -v dnf >/dev/null; then
        line="sudo dnf install vulkan-loader mesa-vulkan-drivers vulkan-validation-layers spirv-tools"
    elif command -v pacman >/dev/null; then
        line="sudo pacman -S vulkan-icd-loader vulkan-swrast vulkan-validation-layers spirv-tools"
    elif [ "$(uname)" = Darwin ]; then
        line="brew install vulkan-loader molten-vk vulkan-validationlayers spirv-tools"
    else
        line="(install a Vulkan loader and driver, the validation layers and SPIRV-Tools)"
    fi
    printf 'The tests need some system packages. To install them, run:\n    %s\n' "$line"
    exit 0
fi

missing=""
for package in libvulkan1 mesa-vulkan-drivers vulkan-validationlayers spirv-tools spirv-cross; do
    dpkg-query --show --showformat '${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed ||
        missing="$missing $package"
done
"$python" -c "import ensurepip" 2>/dev/null || missing="$missing python3-venv"
[ -n "$missing" ] || exit 0

sudo=""
if [ "$(id -u)" != 0 ]; then
    sudo=sudo
    command -v sudo >/dev/null || { echo "As root, run: apt-get install$missing" >&2; exit 1; }
fi
echo "Installing system packages:$missing"
$sudo apt-get update -qq || echo "Some package lists could not be updated; going on with those that were." >&2
# shellcheck disable=SC2086
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends $missing
