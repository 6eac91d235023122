from tests.engines.support import container, make_engine
from tests.podman import podman_image

__all__ = ["container", "make_engine", "podman_image"]
