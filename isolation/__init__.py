"""Namespaces, cgroups, the OCI runtime, images and doors. Knows no protocol."""
