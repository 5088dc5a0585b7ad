"""Launchpad's round gate: a job whose installs and checks each run in a sandbox."""
