"""What only a process of its own can show."""

import os

import pytest

from tests.support import identity_graph, run_python

NO_LOADER = """
        import _cffi_backend, sys, types
        from unittest import mock
        class FFI(_cffi_backend.FFI):
            def dlopen(self, *_):
                raise OSError("cannot load library")
        _cffi_backend.FFI = FFI
"""


def test_import_and_inspect_need_no_loader_and_the_rest_says_so(tmp_path):
    identity_graph(3).save(tmp_path / "m.tosa")
    done = run_python(
        f"""{NO_LOADER}
        from vkaccel.cli import main
        assert main(["inspect", {str(tmp_path / "m.tosa")!r}]) == 0
        assert "vulkan" not in sys.modules
        assert main(["bench", {str(tmp_path / "m.tosa")!r}]) == 1
        """
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.startswith("vkaccel: NoDeviceError: the Vulkan loader was not found; ")
    assert done.stderr.count("\n") == 1


def test_a_missing_driver_is_named(selector, tmp_path):
    nowhere = str(tmp_path / "none.json")
    source = "from vkaccel.cli import main; raise SystemExit(main(['devices']))"
    done = run_python(source, VK_ICD_FILENAMES=nowhere, VK_DRIVER_FILES=nowhere, VKACCEL_VALIDATE="0")
    assert done.returncode == 1
    assert "NoDeviceError: no Vulkan driver offers a device; correct or unset VK_DRIVER_FILES" in done.stderr


BUSY = """
        import os, numpy as np, vkaccel
        from tests.support import matmul_graph
        program = vkaccel.load(matmul_graph(1, 500, 500, 500))
        ones = np.ones((1, 500, 500), np.float32)
        tensor = program.device.tensor(ones)
        job = program.submit({"a": tensor, "b": ones})
"""


def test_exit_with_a_job_in_flight_is_clean(selector):
    done = run_python(BUSY)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_forked_child_gets_an_error_and_the_parent_lives(selector):
    done = run_python(
        f"""{BUSY}
        if os.fork() == 0:
            for call in (job.result, tensor.numpy, vkaccel.Device, lambda: program.run({{"a": ones, "b": ones}})):
                try:
                    call()
                except vkaccel.DeviceError as error:
                    print(error, flush=True)
            program.device.close()
            os._exit(0)
        assert os.wait()[1] == 0 and (job.result()["y"] == 500).all()
        """
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("cannot be used after fork") == 4


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="threads have no affinity here")
def test_no_thread_is_tied_to_a_core(selector):
    done = run_python(
        f"""{BUSY}
        job.result()
        assert all(os.sched_getaffinity(int(tid)) == os.sched_getaffinity(0) for tid in os.listdir("/proc/self/task"))
        """
    )
    assert done.returncode == 0, done.stderr
