#!/bin/sh
# Usage: install_from_conda_forge.sh FOLDER PACKAGE...
set -eu
folder=$1
shift
for tool in micromamba mamba conda; do
    if command -v $tool >/dev/null; then
        echo "Installing $* from conda-forge into $folder"
        rm -rf "$folder"
        exec $tool create --yes --quiet --prefix "$PWD/$folder" --override-channels --channel conda-forge "$@"
    fi
done
echo "Installing $* needs micromamba, mamba or conda on the PATH." >&2
exit 1
