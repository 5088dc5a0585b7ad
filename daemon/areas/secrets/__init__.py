"""Values that a tenant gives to its work, and can never read back."""
