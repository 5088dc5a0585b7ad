"""Reads /input/manifest.json, and writes /output/result.json. It may use the standard library only."""

import json
from pathlib import Path


def judge(answer_file: Path, target_file: Path) -> tuple[str, str]:
    target = json.loads(target_file.read_bytes())
    try:
        answer = json.loads(answer_file.read_bytes())
    except ValueError as error:
        return "inconclusive", f"The answer is not JSON: {error}."
    match answer:
        case [int(a), int(b)] if a > 1 and b > 1 and a * b == target:
            return "verified", f"{a} times {b} is {target}."
        case [int(), int()]:
            return "refuted", f"The answer is not two whole numbers above 1 whose product is {target}."
    # Refute only what you could read. This may be a right answer in another form.
    return "inconclusive", "Write two whole numbers with no quotes and no point, such as [3, 5]."


if __name__ == "__main__":
    # Participants choose their own filenames, so take each path from the manifest.
    manifest = json.loads(Path("/input/manifest.json").read_bytes())
    artifacts = {entry["role"]: Path(entry["path"]) for entry in manifest["artifacts"]}
    reference = {entry["key"]: Path(entry["path"]) for entry in manifest["reference"]}
    result, reason = judge(artifacts["answer"], reference["target"])
    Path("/output/result.json").write_text(json.dumps({"result": result, "reason": reason}))
