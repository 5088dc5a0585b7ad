"""The worker, and all that it makes a sandbox from. It knows nothing of checks, sessions, gates or builds."""
