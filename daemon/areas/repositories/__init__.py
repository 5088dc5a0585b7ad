"""Git for sessions: a clone to start from, and the agent's commits as a bundle."""
