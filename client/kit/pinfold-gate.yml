# Runs the newest round that the base has checks for, or the round in the variable LAUNCHPAD_ROUND.
# The runner needs the label `pinfold`, the pinfold command, and PINFOLD_URL and PINFOLD_TOKEN in its own
# environment (or a local daemon).
name: pinfold-gate

# The entry's code runs only in Pinfold's sandboxes. With `pull_request` an entry could edit this file and
# run on the runner itself; `pull_request_target` takes it from the base. Add no step that runs the checkout.
on: pull_request_target

permissions:
  contents: read

jobs:
  gate:
    runs-on: [self-hosted, linux, pinfold]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.head.sha }}
          path: entry
          fetch-depth: 0
          persist-credentials: false
      - name: Run the round's checks
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
          PROJECT: ${{ vars.LAUNCHPAD_PROJECT || github.event.repository.name }}
          ROUND: ${{ vars.LAUNCHPAD_ROUND }}
        run: |
          newest=$(git -C entry ls-tree --name-only "$BASE:.launchpad/checks" | sed -n 's/^round-//p' | sort -n | tail -n 1)
          pinfold gate run --repo entry --base "$BASE" --project "$PROJECT" --round "${ROUND:-$newest}" \
            --out "$RUNNER_TEMP/gate-transcript.json" --verbose
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gate-transcript
          path: ${{ runner.temp }}/gate-transcript.json
          if-no-files-found: ignore
