"""The earlier name of `RunnerHarness`, which some of our tests still import."""

from .harness import RunnerHarness as Bench

__all__ = ["Bench"]
