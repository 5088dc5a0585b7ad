"""Git for sessions: sending a history, and bringing the agent's commits back."""
