"""Build the runtime, and run Python on it. It needs g++, and torch's CUDA wheel, whose triton brings the headers."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HEADERS = Path(sysconfig.get_path("purelib"), "triton/backends/nvidia/include")
SOURCE = Path(__file__).with_name("runtime.cpp")


def main():
    if shutil.which("g++") is None or not HEADERS.is_dir():
        return "The simulated GPU needs g++, and torch's CUDA wheel for Linux."
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "libcuda.so.1")
        options = ["-O1", "-shared", "-fPIC", f"-I{HEADERS}", f"-Wl,-soname,{library.name}"]
        subprocess.run(["g++", *options, SOURCE, "-o", library], check=True)
        Path(folder, "libnvidia-ml.so.1").symlink_to(library)
        variables = {"SIMULATED_GPUS": "4", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **os.environ}
        variables.pop("CUDA_VISIBLE_DEVICES", None)
        variables.update(LD_PRELOAD=str(library), LD_LIBRARY_PATH=folder, PYTHONPATH=str(SOURCE.parents[2]))
        variables["PYTEST_PLUGINS"] = f"{__package__}.kernels"
        return subprocess.run([sys.executable, *sys.argv[1:]], env=variables).returncode


if __name__ == "__main__":
    sys.exit(main())
