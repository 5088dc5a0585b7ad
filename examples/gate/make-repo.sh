#!/bin/sh
# Makes the example a git repository in a new folder. Branch `base` holds the checks, `reference` solves both
# rounds, and each other folder of entries/ is a branch that breaks the reference in one way.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
mkdir "${1:?usage: make-repo.sh NEW-FOLDER}"
cd "$1"

commit() {
    git add --all
    git -c user.name=Example -c user.email=example@example.invalid -c commit.gpgsign=false commit --quiet -m "$1"
}

branch() {
    git switch --quiet --create "$1" "$2"
    cp -R "$here/entries/$1/." .
    commit "Add the $1 entry"
}

git init --quiet --initial-branch base
cp -R "$here/base/." .
pinfold gate kit --round 1
pinfold gate kit --round 2
commit "Add the checks of rounds 1 and 2"
branch reference base
for name in editor forger hanger silent; do branch "$name" reference; done
git switch --quiet reference
