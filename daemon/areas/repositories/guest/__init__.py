"""The program that runs inside the sandbox of a bundle. It needs only the standard library."""
