from pathlib import Path

print(Path("/interactor/in").read_text())
