import hashlib
import json
import re
import shutil
import subprocess

import pytest

from scripts import build_shaders
from tests.support import ROOT

INDEX = json.loads((build_shaders.SPIRV / "index.json").read_text())


def stale(shaders):
    built = {name: entry["source_sha256"] for name, entry in INDEX.items()}
    wanted = {recipe.name: recipe.digest() for recipe in build_shaders.recipes(shaders)}
    return {name for name, _ in built.items() ^ wanted.items()}


def test_no_module_is_stale():
    assert not stale(build_shaders.SHADERS), "run `make shaders`"
    assert {path.stem for path in build_shaders.SPIRV.glob("*.spv")} == set(INDEX)
    assert json.loads((build_shaders.SPIRV / "codes.json").read_text()) == build_shaders.codes()


def test_an_edit_to_an_include_makes_its_users_stale(tmp_path):
    shaders = shutil.copytree(build_shaders.SHADERS, tmp_path / "shaders")
    with (shaders / "include" / "tensors.glsl").open("a") as file:
        file.write("// an edit\n")
    assert "matmul_tiles.ieee" in stale(shaders)
    assert "identity" not in stale(shaders)


@pytest.mark.parametrize("name", INDEX)
def test_module_is_valid_and_is_what_the_index_describes(name):
    path = build_shaders.SPIRV / f"{name}.spv"
    assert hashlib.sha256(path.read_bytes()).hexdigest() == INDEX[name]["sha256"]
    assert build_shaders.interface(path.read_bytes()).items() <= INDEX[name].items()
    newer = ROOT / ".tools" / "mesa26" / "bin" / "spirv-val"
    if "cooperativeMatrix" in INDEX[name]["features"] and not newer.exists():
        pytest.skip("the system's spirv-val may predate cooperative matrices; `make mesa26` installs one that does not")
    subprocess.run(
        [
            newer if newer.exists() else "spirv-val",
            "--target-env",
            "vulkan1.2",
            "--uniform-buffer-standard-layout",
            path,
        ],
        check=True,
    )


def test_only_the_native_layer_imports_vulkan():
    importers = [
        p for p in (ROOT / "vkaccel").rglob("*.py") if re.search(r"(import|from) vulkan\b", p.read_text("utf-8"))
    ]
    assert importers == [ROOT / "vkaccel" / "native" / "api.py"]
