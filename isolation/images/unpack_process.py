"""The process that unpacks one layer: `unpack_process FOLDER MAX_BYTES MAX_FILES < BLOB`. It prints one JSON value.

Unpacking is mostly Python, so in the worker it would hold the GIL against every other run.
"""

import json
import os
import resource
import select
import sys
import threading
from pathlib import Path

from pinfold.isolation.images.layer import unpack
from pinfold.protocols.worker.errors import BadImage
from pinfold.protocols.worker.facts import TreeSize

#: Room for zstd's largest ordinary window, 128 MB, and the names of a million folders.
MAX_MEMORY_BYTES = 1 << 30
NICENESS = 10


def _end_with_worker() -> None:
    watch = select.poll()
    watch.register(sys.stdout, select.POLLERR)
    watch.poll()
    os._exit(1)


def main(folder: str, max_bytes: str, max_files: str) -> object:
    threading.Thread(target=_end_with_worker, daemon=True).start()
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    os.nice(NICENESS)
    try:
        with open(0, "rb") as source:
            unpacked = unpack(source, Path(folder), TreeSize(int(max_bytes), int(max_files)))
    except BadImage as error:
        return {"refused": str(error)}
    except MemoryError:
        return {"refused": "it needs too much memory to unpack"}
    except OSError as error:
        return {"errno": error.errno}
    return {"diff_id": unpacked.diff_id, "bytes": unpacked.size.bytes, "files": unpacked.size.files}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
