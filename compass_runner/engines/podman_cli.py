"""Builds and runs `podman` commands, and explains their failures."""

import os
import re
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath

import trio
from attrs import field, frozen

from ..protocol.errors import Code, CompassError, code_of_failure

# This is long, since the first use of an image under a new user mapping may copy all of it.
TIMEOUT = 600
USER = 1000
_BUSY_PAUSES = (0.1, 0.5)
# crun names a missing cgroup controller, and runc the file that it would have had.
_NO_CONTROLLER = re.compile(
    r"controller \S+ is not available|(cpu|memory|pids)[.\w]*\.max: no such"
)
_HARDENING = (
    f"--user={USER}:{USER} --cap-drop=all --security-opt=no-new-privileges "
    "--read-only --tmpfs=/tmp:rw,exec,nosuid,nodev,mode=1777 --pid=private "
    # SELinux would have us relabel the mounts, and a borrowed folder is not ours to change.
    "--security-opt=label=disable "
    # Podman must not pull an image, pass on a proxy's password, or use the image's own volumes
    # and commands.
    "--pull=never --http-proxy=false --image-volume=ignore --no-healthcheck --entrypoint=/bin/sh "
    "--log-driver=none --stop-signal=KILL"
)


def _checked_hosts(hosts: Iterable[str] | None) -> tuple[str, ...] | None:
    if hosts is None:
        return None
    from .allowed_hosts import parse_allowed

    return tuple(
        str(parse_allowed(each)) for each in ([hosts] if isinstance(hosts, str) else hosts)
    )


@frozen
class PodmanOptions:
    """The image that a `PodmanEngine` runs, and the limits of each of its containers.

    `image` must be on the machine already, and have `/bin/sh` and `sleep`. `network` is the name
    of a Podman network, such as "none", or None for Podman's default. `memory` is a size in
    Podman's notation, and `pids` counts processes and threads. A limit of None or 0 is not set.

    With `allow_hosts`, a container has no network, and a proxy connects it to these hosts and to
    its built-in agent's provider. Each is written as for `--allow-host`. An empty list allows only
    the provider. Raises `CompassError` for a malformed host, or if `network` names a network too.
    """

    image: str
    network: str | None = None
    memory: str | None = "4g"
    cpus: float | None = 2.0
    pids: int | None = 2048
    allow_hosts: tuple[str, ...] | None = field(default=None, converter=_checked_hosts)

    def __attrs_post_init__(self) -> None:
        if self.allow_hosts is not None and self.network not in (None, "none"):
            raise CompassError(
                Code.INVALID_ARGUMENT,
                f"the network {self.network} would be a way around `allow_hosts`; give only one",
            )


def confinement(options: PodmanOptions, owner: tuple[int, int] | None) -> list[str]:
    """Return the arguments for `podman run` that confine a container.

    The container's `USER` is mapped to `owner` outside, or else to the runner's own user. So both
    sides own the same files, and nothing in the workspace is ever chowned.
    """
    arguments = _HARDENING.split()
    if owner is None:
        arguments.append(f"--userns=keep-id:uid={USER},gid={USER}")
    else:
        for kind, outside in zip(("uid", "gid"), owner, strict=True):
            ranges = id_ranges(outside, _count_ids(kind))
            arguments += [f"--{kind}map={inner}:{outer}:{size}" for inner, outer, size in ranges]
    memory = None if options.memory == "0" else options.memory
    network = options.network if options.allow_hosts is None else "none"
    chosen = {"network": network, "memory": memory, "cpus": options.cpus}
    arguments += [f"--{name}={value}" for name, value in chosen.items() if value]
    # Without the flag Podman has a limit of its own, and runc 1.4 takes 0 for one process.
    return [*arguments, f"--pids-limit={options.pids or -1}"]


def id_ranges(owner: int, count: int) -> list[tuple[int, int, int]]:
    """Map `USER` to `owner`, and the rest of `count` ids to each other in order.

    Each range is the first id inside, the first outside, and a size. Every id is mapped because
    crun opens a mount's source from inside the user namespace, where it cannot pass through a
    private folder of an unmapped user. Podman 4.3 also needs the outside ids to have no gaps. No
    process of ours can take an id other than `USER`.
    """
    low, high = sorted((USER, owner))
    between = (low, low + 1) if owner < USER else (low + 1, low)
    ranges = [
        (0, 0, low),
        (USER, owner, 1),
        (*between, high - low),
        (high + 1, high + 1, count - high - 1),
    ]
    return [each for each in ranges if each[2] > 0]


def _count_ids(kind: str) -> int:
    """Return how many user or group ids exist. There are fewer if we are in a container too."""
    return sum(map(int, Path(f"/proc/self/{kind}_map").read_text().split()[2::3]))


def mount(source: PurePath, target: PurePath, *flags: str) -> str:
    """Return a `--mount` argument. It is CSV and can quote a path, which `--volume` cannot.

    `--volume` would split a path at its colons.
    """
    paths = (f"source={source}", f"target={target}")
    quoted = ('"' + each.replace('"', '""') + '"' for each in paths)
    return ",".join(["--mount=type=bind", *quoted, *flags])


def environment() -> Mapping[str, str]:
    """Return our environment without `COMPASS_*`.

    Podman's helper processes outlive the runner, and have no use for its token.
    """
    return {name: value for name, value in os.environ.items() if not name.startswith("COMPASS_")}


def podman_error(doing: str, output: bytes) -> CompassError:
    """Return the error for a failure of Podman, which printed `output` on its stderr."""
    text = output.decode(errors="replace").strip()[-2000:]
    if (code := code_of_failure(text)).transient:
        return CompassError(code, f"Podman could not {doing}: {text}")
    fix = (
        "Delegate that cgroup controller to the runner's user, or turn its limit off with "
        "--cpus 0, --memory 0 or --pids-limit 0"
        if _NO_CONTROLLER.search(text)
        else "Check that `podman run` works for the runner's user, that the image has /bin/sh, "
        "and the limits and network asked for"
    )
    return CompassError(
        Code.FAILED_PRECONDITION, f"Podman could not {doing}: {text or 'it gave no reason'}. {fix}"
    )


async def podman(
    doing: str, *args: str, stdin: int = subprocess.DEVNULL, ok_codes: tuple[int, ...] = (0,)
) -> subprocess.CompletedProcess[bytes]:
    """Run `podman` with `args`. Raises `CompassError` unless it exits with one of `ok_codes`.

    `doing` completes the message "Podman could not ...". Once begun, the command runs to its end or
    to `TIMEOUT` even if the caller is cancelled, because an interrupted Podman leaves mounts and
    processes behind.
    """
    await trio.lowlevel.checkpoint_if_cancelled()
    with trio.move_on_after(TIMEOUT, shield=True):
        try:
            done = await trio.run_process(
                ["podman", *args],
                stdin=stdin,
                capture_stdout=True,
                capture_stderr=True,
                check=False,
                env=environment(),
                # Its helpers write a file named `oom` in their current folder, and keep it busy.
                cwd="/",
                start_new_session=True,
            )
        except (FileNotFoundError, PermissionError):
            raise CompassError(
                Code.FAILED_PRECONDITION,
                "podman is not on the runner's PATH; install 4.3 or later, or use --engine process",
            ) from None
        if done.returncode not in ok_codes:
            raise podman_error(doing, done.stderr)
        return done
    raise podman_error(doing, f"no answer in {TIMEOUT} s".encode())


async def require_image(image: str) -> None:
    """Raise `FAILED_PRECONDITION` unless `image` is on this machine."""
    found = await podman("look for the image", "image", "exists", "--", image, ok_codes=(0, 1))
    if found.returncode and found.stderr.strip():
        # Podman also exits with 1 when it cannot read its own configuration.
        await podman("start", "info")
    if found.returncode:
        raise CompassError(
            Code.FAILED_PRECONDITION,
            f"the image {image!r} is not on this machine, and the runner never pulls one; "
            "get it with `podman pull` or `podman build` as the runner's user",
        )


async def remove(*containers: str) -> None:
    """Remove these Podman containers, whether they are running, stopped or already gone.

    On a loaded machine Podman can find one of a container's mounts busy. It is safe to retry.
    """
    arguments = ("rm", "--force", "--ignore", "--time=0", "--", *containers)
    for pause in _BUSY_PAUSES:
        try:
            await podman("remove a container", *arguments)
            return
        except CompassError as error:
            if "resource busy" not in error.message:
                raise
        await trio.sleep(pause)
    await podman("remove a container", *arguments)
