"""The Agent Client Protocol, and the contract that a harness is held to."""
