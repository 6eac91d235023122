"""Deletes a tree that an agent made, which may be read-only, very deep and full of links.

`shutil.rmtree` recurses and holds a descriptor for each level, so a deep tree exhausts one or the
other. This walk holds one folder open at a time, and climbs back through `..`.
"""

import errno
import os
import shutil
import stat
from pathlib import Path


def delete(path: Path) -> None:
    """Delete `path`, if it exists, and nothing outside it. This blocks, and may raise `OSError`."""
    if not hasattr(os, "O_PATH"):
        # No built-in engine runs on such a system, but a runner with another engine does.
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
        return
    # A file or an empty folder needs no descriptor, so a rollback works when none is free.
    if _remove(os.fspath(path), None):
        return
    try:
        here = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    except FileNotFoundError:
        return
    names = [path.name]
    # For each folder above `here`: its identity, and the names in it that are still to delete.
    above: list[tuple[os.stat_result, list[str]]] = []
    try:
        while names or above:
            if not names:
                parent, names = above.pop()
                here = _change_folder(here, "..")
                if not os.path.samestat(parent, os.fstat(here)):
                    raise OSError(errno.EBUSY, "a folder in it was moved meanwhile", str(path))
                os.rmdir(names.pop(), dir_fd=here)
            elif _remove(names[-1], here):
                names.pop()
            else:
                above.append((os.fstat(here), names))
                here = _change_folder(here, names[-1])
                names = _unlock_and_list(here)
    finally:
        os.close(here)


def _remove(name: str, folder: int | None) -> bool:
    """Remove `name` from `folder`. Return False if it is a folder that must be emptied first."""
    try:
        try:
            os.unlink(name, dir_fd=folder)
        except IsADirectoryError:
            # A mount point fails here with EBUSY, so we never walk into one.
            os.rmdir(name, dir_fd=folder)
    except FileNotFoundError:
        pass
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True


def _change_folder(folder: int, name: str) -> int:
    """Open the folder `name` in `folder`, and close `folder`.

    With O_PATH, this needs no permission on the folder that it opens.
    """
    entered = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
    os.close(folder)
    return entered


def _unlock_and_list(folder: int) -> list[str]:
    """Give the owner full access to `folder`, and return the names in it."""
    # An O_PATH descriptor can be neither changed nor read, except by its name in /proc.
    path = f"/proc/self/fd/{folder}"
    if os.fstat(folder).st_mode & stat.S_IRWXU != stat.S_IRWXU:
        os.chmod(path, stat.S_IRWXU)
    return os.listdir(path)
