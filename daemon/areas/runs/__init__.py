"""Runs and blobs over HTTP, and the plain command."""
