"""The commands for checkers, submissions and their receipts."""
