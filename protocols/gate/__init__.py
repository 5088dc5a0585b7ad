"""Launchpad's round checks: which checks run, when they pass, and the transcript that says so."""
