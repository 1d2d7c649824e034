"""Builds shaders/ into vkaccel/spirv/: one .spv file per module, and index.json, which describes them.

Usage: build_shaders.py GLSLANG   (`make shaders` supplies the pinned one)
"""

import hashlib
import json
import re
import struct
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SHADERS = ROOT / "shaders"
SPIRV = ROOT / "vkaccel" / "spirv"

OP_NAME, OP_CAPABILITY, OP_VARIABLE, OP_DECORATE = 5, 17, 59, 71
SPEC_ID, BINDING = 1, 33
BINDING_KINDS = {0: "texels", 12: "storage"}  # by storage class

# The optional Vulkan feature behind each SPIR-V capability. A capability that is not listed stops the build.
FEATURES = {
    1: None,  # Shader
    47: None,  # ImageBuffer
    61: None,  # GroupNonUniform
    65: "subgroupShuffle",
    4466: "shaderSignedZeroInfNanPreserveFloat32",
    4467: "shaderRoundingModeRTEFloat32",
}


@dataclass(frozen=True)
class Recipe:
    name: str
    source: Path
    defines: tuple[str, ...]
    compiler_version: str

    def digest(self) -> str:
        """Changes whenever the module would."""
        texts = [path.read_text(encoding="utf-8") for path in with_includes(self.source)]
        return hashlib.sha256(json.dumps([self.compiler_version, self.defines, texts]).encode()).hexdigest()


def with_includes(source: Path) -> Iterator[Path]:
    yield source
    for name in re.findall(r'^\s*#include "(.+)"', source.read_text(encoding="utf-8"), re.MULTILINE):
        yield from with_includes(source.parent / name)


def recipes(shaders: Path = SHADERS) -> Iterator[Recipe]:
    manifest = tomllib.loads((shaders / "manifest.toml").read_text(encoding="utf-8"))
    for kernel, entry in manifest["kernels"].items():
        variants = {f"{kernel}.{mode}": [f"MODE_{mode}"] for mode in entry.get("float_modes", [])} or {kernel: []}
        for name, defines in variants.items():
            yield Recipe(name, shaders / entry["source"], (*entry.get("defines", []), *defines), manifest["glslang"])


def instructions(code: bytes) -> Iterator[tuple[int, tuple[int, ...]]]:
    words = struct.unpack(f"<{len(code) // 4}I", code)
    at = 5  # past the header
    while at < len(words):
        length, opcode = divmod(words[at], 1 << 16)
        yield opcode, words[at + 1 : at + length]
        at += length


def interface(code: bytes) -> dict[str, object]:
    """What the Python side must know of a module, read from the module so that the two cannot drift apart."""
    names, classes, features, constants, bindings = {}, {}, set(), {}, {}
    for opcode, (target, *rest) in ((opcode, operands) for opcode, operands in instructions(code) if operands):
        if opcode == OP_NAME:
            names[target] = struct.pack(f"<{len(rest)}I", *rest).rstrip(b"\0").decode()
        elif opcode == OP_CAPABILITY:
            features.add(FEATURES[target])
        elif opcode == OP_VARIABLE:
            classes[rest[0]] = rest[1]
        elif opcode == OP_DECORATE and rest[0] == SPEC_ID:
            constants[target] = rest[1]
        elif opcode == OP_DECORATE and rest[0] == BINDING:
            bindings[rest[1]] = target
    return {
        "features": sorted(filter(None, features)),
        "bindings": [BINDING_KINDS[classes[bindings[number]]] for number in range(len(bindings))],
        "constants": {names[target]: number for target, number in constants.items() if target in names},
    }


def build(glslang: str, recipe: Recipe) -> dict[str, object]:
    target = SPIRV / f"{recipe.name}.spv"
    preamble = "#extension GL_GOOGLE_include_directive : require"
    defines = [f"-D{name}" for name in recipe.defines]
    command = [glslang, "--quiet", "--target-env", "vulkan1.2", f"-P{preamble}", *defines, "-o", target, recipe.source]
    if subprocess.run(command, check=False).returncode:
        sys.exit(f"{recipe.name} did not compile")
    code = target.read_bytes()
    return interface(code) | {"source_sha256": recipe.digest(), "sha256": hashlib.sha256(code).hexdigest()}


def main(glslang: str) -> None:
    wanted = list(recipes())
    found = subprocess.run([glslang, "--version"], capture_output=True, text=True, check=True).stdout.splitlines()[0]
    if not found.endswith(f":{wanted[0].compiler_version}"):
        sys.exit(f"shaders/manifest.toml pins glslang {wanted[0].compiler_version}, but {glslang} says: {found}")
    index = {recipe.name: build(glslang, recipe) for recipe in wanted}
    for path in SPIRV.glob("*.spv"):
        if path.stem not in index:
            path.unlink()
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in index.items())
    (SPIRV / "index.json").write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")
    print(f"Built {len(index)} modules")


if __name__ == "__main__":
    main(*sys.argv[1:])
