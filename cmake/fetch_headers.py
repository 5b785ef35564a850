"""Usage: fetch_headers.py INCLUDE_FOLDER NAME...

Downloads the named headers from conda-forge. They have no PyPI package. On failure it prints the
cause in one line.
"""

import asyncio
import os
import shutil
import sys
import tempfile
from pathlib import Path

# Each folder of headers: its package and that one's SHA-256. Exact files need no index and no
# solver, and the headers are the same on every platform.
PACKAGES = {
    "hwy": (
        "libhwy-1.4.0-h57c4cff_2",
        "06ab9eb5db305b29f0f671dced4a43eca4b0c1990351bad963d25341057f74d4",
    ),
    "dlpack": (
        "dlpack-1.3-hecca717_0",
        "537cc39a2e0df25025b5a39efcf94439a68487cfa3b7dc04d85035749827ff7e",
    ),
    "onnxruntime": (
        "onnxruntime-cpp-1.24.2-hc421db2_0_cpu",
        "b7bfb985994f2fd5efec3e513e07f4ee54b5b452db93f9e3c377fbffc4a1561c",
    ),
}
TIMEOUT_SECONDS = 600


async def fetch(include: Path, name: str) -> None:
    from rattler import Channel, Client
    from rattler.package_streaming import download_and_extract

    package, digest = PACKAGES[name]
    url = f"{Channel('conda-forge').base_url}linux-64/{package}.conda"
    include.mkdir(parents=True, exist_ok=True)
    # The folder appears whole or not at all, so that the next build cannot find half of it.
    with tempfile.TemporaryDirectory(dir=include.parent) as staging:
        client = Client.default_client(timeout=TIMEOUT_SECONDS)
        actual, _ = await download_and_extract(client, url, Path(staging))
        if actual.hex() != digest:
            raise ValueError(f"{package} has the wrong checksum")
        shutil.rmtree(include / name, ignore_errors=True)
        Path(staging, "include", name).rename(include / name)


def main(include: str, *names: str) -> int:
    try:
        for name in names:
            asyncio.run(fetch(Path(include), name))
    except Exception as error:
        print(*str(error).split(), flush=True)
        return 1
    return 0


if __name__ == "__main__":
    # py-rattler's threads cannot be joined, and crash if they meet the interpreter's shutdown.
    os._exit(main(*sys.argv[1:]))
