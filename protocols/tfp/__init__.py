"""TfP's run protocol and verifier packages."""
