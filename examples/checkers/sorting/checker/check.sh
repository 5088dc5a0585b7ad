#!/bin/sh
# Is the answer the reference's numbers in order? Each input folder holds one file, named by its owner.
set -eu
export LC_ALL=C

# The words of a folder's file, one on each line. How an editor saved them must not change the verdict.
words() {
    file=$(find "$1" -type f)
    case $(od -An -N3 -tx1 "$file" | tr -d ' ') in
    efbbbf) tail -c +4 "$file" ;;                       # UTF-8 with a byte-order mark
    fffe* | feff*) tail -c +3 "$file" | tr -d '\000' ;; # UTF-16, as PowerShell writes
    *) cat "$file" ;;
    esac | tr -s '[:space:]' '\n' | tr '\000' '?' | awk NF
}

words /input/reference/numbers | sort -n >/tmp/expected
words /input/artifacts/answer >/tmp/answer
if grep -Eqvx -e '-?[0-9]+' /tmp/answer; then
    echo '{"result": "inconclusive", "reason": "The answer must be whole numbers, separated by spaces or lines."}'
elif cmp /tmp/expected /tmp/answer >&2; then
    echo '{"result": "verified", "reason": "The numbers are in order."}'
else
    echo '{"result": "refuted", "reason": "These are not the given numbers in order."}'
fi >/output/result.json
