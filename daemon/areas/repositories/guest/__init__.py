"""The program that runs inside the sandbox of a bundle. It stands alone on the standard library."""
