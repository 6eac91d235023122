import os
import signal
import subprocess

import pytest

from compass_runner.engines import pidfd


@pytest.mark.parametrize("wrapped", [True, False])
def test_a_process_is_signalled_until_it_is_gone(wrapped, monkeypatch):
    if not wrapped:
        monkeypatch.delattr(os, "pidfd_open", raising=False)
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child,
        pidfd.signaller(child.pid) as send,
    ):
        send(signal.SIGKILL)
        assert child.wait() == -signal.SIGKILL
        with pytest.raises(ProcessLookupError):
            send(signal.SIGKILL)
