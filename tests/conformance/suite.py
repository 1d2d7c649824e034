"""The official TOSA conformance suite: generating its tests, their data, and the reference model's results."""

import json
import os
import re
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from tests.reference import run_reference_model, tool

EXTENSIONS = ["bf16", "fp8e4m3", "fp8e5m2", "int16", "int4", "doubleround", "controlflow", "variable", "fft"]
# The generator skips these when it leaves the data for later.
EAGER_OPERATORS = ["cond_if", "while_loop"]


def generate(folder, operators=(), jobs=1):
    """Writes the tests of some operators, or of all, unless `folder` has them already."""
    if folder.exists():
        return
    partial = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    command = ["tosa_verif_conformance_generator", "--tosa-version", "1.0.2"]
    command += ["--profile", "tosa-pro-int", "tosa-pro-fp", "--extension", *(f"tosa-ext-{e}" for e in EXTENSIONS)]
    command += ["--test-type", "both", "--output-type", "binary", "--output-directory", ".", "--jobs", str(jobs)]
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])  # it runs its siblings by name
    lazy = [name for name in operators if name not in EAGER_OPERATORS]
    eager = [name for name in EAGER_OPERATORS if name in operators or not operators]
    runs = [["--lazy-data-generation", *(["--operators", *lazy] if lazy else [])]] if lazy or not operators else []
    for options in runs + ([["--operators", *eager]] if eager else []):
        done = subprocess.run(
            command + options, cwd=partial, env=os.environ | {"PATH": path}, capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(f"the generator failed:\n{done.stderr[-2000:]}")
    shutil.rmtree(partial / "conformance_build", ignore_errors=True)
    partial.rename(folder)


def cases(folder):
    return [Case(path.parent) for path in sorted(folder.glob("operators/**/desc.json"))]


@cache
def _data_generator():
    from tosa_tools.generator.datagenerator import GenerateLibrary

    return GenerateLibrary(tool("tosa_reference_model/libtosa_reference_generate_lib.so"))


@dataclass(frozen=True)
class Case:
    folder: Path

    @property
    def name(self):
        return self.folder.name

    @cached_property
    def description(self):
        return json.loads((self.folder / "desc.json").read_bytes())

    @property
    def negative(self):
        return self.description["expected_failure"]

    @property
    def oversize(self):
        return self.description["test_details"].get("oversize", False)

    @property
    def kind(self):
        """Its operator, with the dtypes that it works on or the ERROR_IF condition that it meets."""
        dtypes = re.findall(r"(?<=[_x])(?:out|acc)?(?:b|i\d+|b?f16|f32|f8e\dm\d)(?=[_x]|$)", self.name)
        details = self.description["test_details"]
        return details["operator"], details.get("ERRORIF") or " ".join(dtypes)

    def prepare(self, data):
        """Puts the inputs and the reference model's results in the folder `data`, unless they are there already."""
        from tosa_tools.json2numpy.json2numpy import json_to_npy

        if (data / "ready").exists():
            return
        shutil.rmtree(data, ignore_errors=True)
        shutil.copytree(self.folder, data, ignore=shutil.ignore_patterns("*.cpp"))
        for path in (data / name for name in self.description["ifm_file"]):
            if not path.exists() and path.with_suffix(".json").exists():
                json_to_npy(path.with_suffix(".json"))
            elif not path.exists():
                _data_generator().set_config(self.description)
                _data_generator().write_numpy_files(data)
        if not self.negative:
            run_reference_model(data / "desc.json", precise=True)
        (data / "ready").touch()

    def verify(self, data, output, result_file):
        """What the official verifier objects to in one output, or None."""
        reference = self.description["ofm_file"][self.description["ofm_name"].index(output)]
        command = [tool("bin/tosa_verify"), "--test_desc", data / "desc.json", "--ofm_name", output]
        command += ["--imp_result_file", result_file, "--ref_result_file", data / reference]
        if self.description["test_requirements"].get("bounds_file_required"):
            command += ["--bnd_result_file", data / f"bounds_{reference}"]
        done = subprocess.run(command, capture_output=True, text=True)
        return f"{output}: {(done.stderr + done.stdout).strip()[:600]}" if done.returncode else None
