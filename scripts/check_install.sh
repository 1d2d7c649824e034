#!/bin/sh
# Installs a wheel, and then the last commit by URL, each into a new environment, and uses them away from the checkout.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
cp "$root/examples/demo.py" .

"$root/.venv/bin/python" -m build --outdir dist "$root" >build.log 2>&1 || { cat build.log; exit 1; }
"$root/.venv/bin/python" -m venv from-wheel
wheel=$(echo dist/*.whl)
[ "$(wc -c <"$wheel")" -lt 5000000 ] || { echo "The wheel is over 5 MB." >&2; exit 1; }
"$root/.venv/bin/python" -m zipfile --list "$wheel" | grep vkaccel/py.typed
from-wheel/bin/pip install --quiet "${wheel}[test]"
from-wheel/bin/python demo.py
from-wheel/bin/vkaccel selftest

"$root/.venv/bin/python" -m venv from-git
from-git/bin/pip install --quiet "git+file://$root"
from-git/bin/python demo.py

# The development environment is held back by tosa-tools, so this is where the newest NumPy and onnx are tested.
cd "$root"
"$scratch/from-wheel/bin/pytest" -n auto -m "not large" tests/cli/test_commands.py tests/formats tests/graph tests/onnx \
    tests/runtime/test_attention.py tests/runtime/test_program.py tests/runtime/test_service.py
