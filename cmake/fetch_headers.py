"""Installs the header-only build dependencies from conda-forge into the given prefix.

Highway, DLPack and ONNX Runtime's C API have no PyPI package that holds their headers.
"""

import asyncio
import sys

from rattler import VirtualPackage, install, solve

PACKAGES = {
    "libhwy": ">=1.3,<2",
    "dlpack": ">=1.3,<2",
    "onnxruntime-cpp": "==1.24.2 *cpu",
}


async def fetch(prefix: str) -> None:
    specs = [f"{name} {version}" for name, version in PACKAGES.items()]
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    wanted = [record for record in records if record.name.normalized in PACKAGES]
    await install(wanted, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(fetch(sys.argv[1]))
