"""Reads a user's folder as the files of a config bundle."""

import os
from pathlib import Path

from .protocol.bundle import File
from .protocol.errors import Code, CompassError
from .protocol.limits import MAX_CONFIG_BYTES, MAX_CONFIG_FILES


def read_folder(folder: Path) -> dict[str, File]:
    """Return every file under `folder`, apart from those in `.git`. This blocks.

    A link is followed only to a file inside the folder, so nothing is sent by surprise. Anything
    else raises `INVALID_ARGUMENT`, as does a file that cannot be read. Reading stops just past the
    limits on a bundle's size, and `bundle.pack` then reports which was exceeded.
    """
    files: dict[str, File] = {}
    room = MAX_CONFIG_BYTES + 1
    try:
        root = folder.resolve(strict=True)
        pending = [root]
        while pending and room > 0 and len(files) <= MAX_CONFIG_FILES:
            path = pending.pop()
            if path.is_dir() and not path.is_symlink():
                pending += (each for each in path.iterdir() if each.name != ".git")
            elif path == root:
                raise ValueError("it is not a folder")
            elif path.is_file() and path.resolve().is_relative_to(root):
                with path.open("rb") as file:
                    data = file.read(room)
                room -= len(data)
                files[path.relative_to(root).as_posix()] = File(data, os.access(path, os.X_OK))
            else:
                raise ValueError(f"{path} is not a plain file inside it; copy it in or remove it")
    except (OSError, ValueError) as error:
        raise CompassError(Code.INVALID_ARGUMENT, f"cannot push {folder}: {error}") from None
    return files
