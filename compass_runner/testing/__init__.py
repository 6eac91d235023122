"""Test with the real runner."""
