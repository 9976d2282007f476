"""Prove the GPU paths: the check, the GPU tests, and the bandwidth of each kind of update.

    python tools/gpu_suite.py [--out runs/gpu]

It runs in this interpreter's environment, installs nothing, and needs no network. Beyond the
package's own dependencies it needs pytest. A test file whose libraries are missing is skipped.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
_GPU_TEST = re.compile(r"^@on_an_accelerator|^@on_cuda|mark\.gpu", re.MULTILINE)


def files_with_gpu_tests() -> list[str]:
    """Only these are collected, since importing all the others would take long."""
    files = sorted((ROOT / "tests").rglob("test_*.py"))
    return [str(file) for file in files if _GPU_TEST.search(file.read_text(encoding="utf-8"))]


def parts(out: Path) -> dict[str, list[str]]:
    """Python's arguments for each part."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=gpu"]
    torchrun.append("--local-addr=127.0.0.1")  # with no network, the host's name may not resolve
    pytest = ["-m", "pytest", "-m", "gpu", "-q", "--tb=short", "--skip-missing-packages"]
    pytest += ["-o", "tmp_path_retention_policy=failed"]  # the tests of memory write 10 GB in all
    return {
        "check": [*torchrun, "-m", "fsdp_ema", "check", "--folder", str(out)],
        "tests": [*pytest, *files_with_gpu_tests()],
        "bandwidth": ["tools/benchmark.py", "--out", str(out), "--cases", "bandwidth"],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"), help="for the results")
    out = parser.parse_args().out.resolve()
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no CUDA device, so nothing would be proved.")
    # The checkout comes first, so that it need not be installed, and no other copy is tested.
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}
    # Some images turn TF32 on, and the tests compare products with the CPU's float32.
    environment["NVIDIA_TF32_OVERRIDE"] = "0"
    failed = []
    for name, arguments in parts(out).items():
        began = time.monotonic()
        status = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment).returncode
        verdict = "FAILED" if status else "passed"
        print(f"== {name}: {verdict} in {time.monotonic() - began:.0f} s\n", flush=True)
        if status:
            failed.append(name)
    print(f"Failed: {', '.join(failed)}" if failed else "All parts passed.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
