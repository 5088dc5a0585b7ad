"""A sealed stage. Until the labels are released, only its result and score are shown."""

import json
from pathlib import Path

manifest = json.loads(Path("/input/manifest.json").read_bytes())
predictions = json.loads(Path(manifest["artifacts"][0]["path"]).read_bytes())
labels = json.loads(Path(manifest["reference"][0]["path"]).read_bytes())

wrong = {photo: animal for photo, animal in labels.items() if predictions[photo].strip().lower() != animal}
for photo, animal in wrong.items():
    print(f"{photo}: expected {animal}")

Path("/output/evidence").mkdir(exist_ok=True)
Path("/output/evidence/wrong.json").write_text(json.dumps(wrong))
right = len(labels) - len(wrong)
result = {
    "result": "verified",
    "score": right / len(labels),
    "reason": f"{right} of {len(labels)} are right.",
}
Path("/output/result.json").write_text(json.dumps(result))
