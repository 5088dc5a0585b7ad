import sys
from pathlib import Path

secret = int(Path(sys.argv[1]).read_bytes())
for _ in range(10):
    try:
        guess = int(sys.stdin.buffer.readline(100))
    except ValueError:
        break
    print("correct" if guess == secret else "higher" if guess < secret else "lower", flush=True)
    if guess == secret:
        sys.exit(42)
sys.exit(43)
