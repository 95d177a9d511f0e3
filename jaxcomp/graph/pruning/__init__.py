"""Finds channels that go together, and removes them."""
