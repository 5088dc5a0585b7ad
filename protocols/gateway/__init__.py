"""The rules of the model gateway and of the tool server that a session sees."""
