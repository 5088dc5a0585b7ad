"""Commands for kept sandboxes."""
