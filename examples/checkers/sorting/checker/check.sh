#!/bin/sh
# Is the answer the reference's numbers in order? Each input folder holds one file, named by its owner.
set -eu
sort -n /input/reference/numbers/* >/tmp/expected
tr -d '\r' <"$(find /input/artifacts/answer -type f)" >/tmp/answer
if cmp /tmp/expected /tmp/answer >&2; then
    echo '{"result": "verified", "reason": "The numbers are in order."}'
else
    echo '{"result": "refuted", "reason": "These are not the given numbers in order."}'
fi >/output/result.json
