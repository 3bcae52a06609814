# Runs entries again. That runs their code, so these jobs have no secrets and cannot write.
name: leaderboard

on:
  pull_request: # With no filter by path, which would leave a required check pending.
  workflow_dispatch:
    inputs:
      only:
        description: The entry to verify, by name; leave it empty for all

permissions:
  contents: read

defaults:
  run:
    shell: bash # With pipefail.

jobs:
  pull-request:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 350
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 2
          persist-credentials: false
      - name: Switch from the merge commit to the base branch
        run: git checkout --detach HEAD^1
      - uses: ./.github/actions/install
      - run: python leaderboard/check_pull_request.py "$GITHUB_SHA" | tee "$GITHUB_STEP_SUMMARY"
      - if: failure()
        uses: actions/upload-artifact@v7
        with:
          name: rerun
          path: runs/pull-request
          if-no-files-found: ignore

  record:
    if: github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 350
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: ./.github/actions/install
      - env:
          ONLY: ${{ inputs.only }}
        run: sensegym leaderboard --verify ${ONLY:+--only "$ONLY"}
      - if: ${{ !cancelled() }} # The entries may have changed any file, so only data is kept.
        uses: actions/upload-artifact@v7
        with:
          name: verdicts
          path: |
            leaderboard/verified.json
            leaderboard/rerun/*.json
