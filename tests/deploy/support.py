import os
import shutil
from pathlib import Path

import pytest
import trustme

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples/deploy"


class Pki:
    """An authority, and its certificate for `localhost` but not for 127.0.0.1."""

    def __init__(self, folder):
        self.authority = trustme.CA()
        self.ca, self.cert, self.key = (folder / f"{name}.pem" for name in ("ca", "cert", "key"))
        self.authority.cert_pem.write_to_path(self.ca)
        issued = self.authority.issue_cert("localhost")
        issued.cert_chain_pems[0].write_to_path(self.cert)
        issued.private_key_pem.write_to_path(self.key)


def program(name):
    found = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return found
