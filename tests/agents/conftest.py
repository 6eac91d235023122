from tests.engines.support import container, make_engine

__all__ = ["container", "make_engine"]
