"""Agents: a verified harness, bound to a model route, a size, a budget and tools."""
