"""Harness releases and profiles, their conformance, and the agents that are built on them."""
