"""A public stage: is there one prediction for each photo? Its reasons reach the participant at once."""

import json
import re
from pathlib import Path


def judge(manifest):
    photos = json.loads(Path(manifest["reference"][0]["path"]).read_bytes())
    try:
        predictions = json.loads(Path(manifest["artifacts"][0]["path"]).read_bytes())
    except ValueError as error:
        return {"result": "inconclusive", "reason": f"The predictions are not JSON: {error}."}
    if not isinstance(predictions, dict):
        return {"result": "refuted", "reason": "The predictions must be an object, from photo to animal."}
    if missing := [photo for photo in photos if photo not in predictions]:
        return {"result": "refuted", "reason": f"There is no prediction for {missing[0]}."}
    # The score is sealed, so a name that could never match must be pointed out here.
    for photo in photos:
        if not (isinstance(name := predictions[photo], str) and re.fullmatch("[A-Za-z]+", name.strip())):
            return {"result": "refuted", "reason": f"The prediction for {photo} must be one word, in A to Z."}
    return {"result": "verified", "reason": "There is a prediction for each photo."}


manifest = json.loads(Path("/input/manifest.json").read_bytes())
Path("/output/result.json").write_text(json.dumps(judge(manifest)))
