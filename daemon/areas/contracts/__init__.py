"""Contracts: packages, the conformance of their checkers, and the verification of submissions."""
