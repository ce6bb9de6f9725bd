"""What a host runs first: fetch the bundle, check it, and hand over to the marin-assets that is in it.

This file's text is the argument of `python -c`, so it imports nothing of the package.
"""

import hashlib
import importlib
import io
import json
import os
import sys
import tarfile
import tempfile
import time
from typing import Any

import fsspec

_TRIES = 6


def unpack(url: str, sha256: str, folder: str) -> dict[str, Any]:
    """Returns the bundle's manifest."""
    for number in range(1, _TRIES + 1):
        try:
            content = fsspec.core.url_to_fs(url)[0].cat_file(url)
            break
        except Exception as error:
            is_gone = isinstance(error, FileNotFoundError) and "://" in url  # A shared disk may show it a minute late.
            if number == _TRIES or is_gone or isinstance(error, PermissionError):
                raise OSError(f"cannot read {url}: {type(error).__name__}: {error}") from error
            time.sleep(2**number)
    if hashlib.sha256(content).hexdigest() != sha256:
        raise OSError(f"{url} is not the bundle that was uploaded")
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    with open(os.path.join(folder, "manifest.json"), "rb") as file:
        return json.load(file)


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="marin-") as folder:
        try:
            manifest = unpack(sys.argv[1], sys.argv[2], folder)
        except OSError as error:
            sys.exit(str(error))
        sys.path.insert(0, os.path.join(folder, manifest["library"]))
        importlib.import_module("marin_assets")
        del sys.path[0]
        try:
            sys.exit(importlib.import_module("marin_assets.compute.host").serve(folder, manifest))
        except ModuleNotFoundError as error:
            sys.exit(f"the image lacks {error.name}, which this release of marin-assets needs. Build the image again.")


if __name__ == "__main__":
    main()
