"""Builds shaders/ into vkaccel/spirv/: one .spv file per module, index.json, which describes them, and codes.json.

Usage: build_shaders.py GLSLANG   (`make shaders` supplies the pinned one)
"""

import hashlib
import itertools
import json
import re
import struct
import subprocess
import sys
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SHADERS = ROOT / "shaders"
SPIRV = ROOT / "vkaccel" / "spirv"

OP_NAME, OP_MEMBER_NAME, OP_CAPABILITY, OP_CONSTANT, OP_VARIABLE, OP_DECORATE = 5, 6, 17, 43, 59, 71
OP_TYPE_INT, OP_TYPE_FLOAT, OP_TYPE_ARRAY, OP_TYPE_STRUCT = 21, 22, 28, 30
SPEC_ID, BUILT_IN, BINDING, SUBGROUP_ID = 1, 11, 33, 40
BINDING_KINDS = {0: "texels", 2: "parameters", 12: "storage"}  # by storage class

# The optional Vulkan feature behind each SPIR-V capability. A capability that is not listed stops the build.
FEATURES = {
    1: None,  # Shader
    9: "shaderFloat16",
    11: "shaderInt64",
    39: "shaderInt8",
    47: None,  # ImageBuffer
    61: None,  # GroupNonUniform
    63: "subgroupArithmetic",
    65: "subgroupShuffle",
    4466: "shaderSignedZeroInfNanPreserveFloat32",
    4467: "shaderRoundingModeRTEFloat32",
    5345: "vulkanMemoryModel",
    5346: "vulkanMemoryModelDeviceScope",
    6018: "shaderIntegerDotProduct",  # of packed bytes
    6019: "shaderIntegerDotProduct",
    6022: "cooperativeMatrix",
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
        modes = [(f".{mode}", [f"MODE_{mode}"]) for mode in entry.get("float_modes", [])] or [("", [])]
        for loads, (suffix, defines) in itertools.product(entry.get("loads", ["buffers"]), modes):
            name, defines = (f"{kernel}.texels", [*defines, "TEXELS"]) if loads == "texels" else (kernel, defines)
            source = shaders / f"{entry.get('source', kernel)}.comp"
            yield Recipe(name + suffix, source, (*defines, *entry.get("defines", [])), manifest["glslang"])


def codes(shaders: Path = SHADERS) -> dict[str, int]:
    """The opcodes, type codes and limits that lowering shares with the shaders."""
    text = "".join(path.read_text(encoding="utf-8") for path in sorted(shaders.glob("include/*.glsl")))
    found = re.findall(r"^const uint ((?:OP|TYPE|ACCESS|MAX)_\w+) = (\w+);", text, re.MULTILINE)
    return {name: int(value, 0) for name, value in found}


def instructions(code: bytes) -> Iterator[tuple[int, tuple[int, ...]]]:
    words = struct.unpack(f"<{len(code) // 4}I", code)
    at = 5  # past the header
    while at < len(words):
        length, opcode = divmod(words[at], 1 << 16)
        yield opcode, words[at + 1 : at + length]
        at += length


def text(words: Sequence[int]) -> str:
    return struct.pack(f"<{len(words)}I", *words).rstrip(b"\0").decode()


def interface(code: bytes) -> dict[str, object]:
    """What the Python side must know of a module, read from the module so that the two cannot drift apart."""
    names, classes, features, constants, bindings = {}, {}, set(), {}, {}
    for opcode, (target, *rest) in ((opcode, operands) for opcode, operands in instructions(code) if operands):
        if opcode == OP_NAME:
            names[target] = text(rest)
        elif opcode == OP_CAPABILITY:
            features.add(FEATURES[target])
        elif opcode == OP_VARIABLE:
            classes[rest[0]] = rest[1]
        elif opcode == OP_DECORATE and rest[0] == SPEC_ID:
            constants[target] = rest[1]
        elif opcode == OP_DECORATE and rest == [BUILT_IN, SUBGROUP_ID]:  # it counts on subgroups that are whole
            features.add("computeFullSubgroups")
        elif opcode == OP_DECORATE and rest[0] == BINDING:
            bindings[rest[1]] = target
    block = next((target for target, name in names.items() if name == "Parameters"), None)
    return {
        "features": sorted(filter(None, features)),
        "bindings": [BINDING_KINDS[classes[bindings[number]]] for number in range(len(bindings))],
        "constants": {names[target]: number for target, number in constants.items() if target in names},
        "parameters": {} if block is None else parameters(code, block),
    }


def parameters(code: bytes, block: int) -> dict[str, int]:
    """The words that each parameter takes, in order. They are made of 32-bit scalars, which leaves no gaps."""
    member_names, members, values, words = {}, {}, {}, {}
    for opcode, operands in instructions(code):
        if opcode == OP_MEMBER_NAME:
            member_names[operands[:2]] = text(operands[2:])
        elif opcode == OP_CONSTANT:
            values[operands[1]] = operands[2]
        elif opcode in (OP_TYPE_INT, OP_TYPE_FLOAT):
            words[operands[0]] = 1
        elif opcode == OP_TYPE_ARRAY and operands[1] in words and operands[2] in values:
            words[operands[0]] = words[operands[1]] * values[operands[2]]
        elif opcode == OP_TYPE_STRUCT and all(member in words for member in operands[1:]):
            members[operands[0]] = operands[1:]
            words[operands[0]] = sum(words[member] for member in operands[1:])

    def fields(owner: int) -> Iterator[tuple[str, int]]:
        for number, member in enumerate(members[owner]):
            name = member_names[owner, number]
            yield from fields(member) if name == "geometry" else [(name, words[member])]

    return dict(fields(block))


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
    (SPIRV / "codes.json").write_text(json.dumps(codes(), indent=0) + "\n", encoding="utf-8")
    print(f"Built {len(index)} modules")


if __name__ == "__main__":
    main(*sys.argv[1:])
