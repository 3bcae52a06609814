# A pull request can edit the workflow that verifies it, but not this one, which GitHub takes from the default
# branch. It only lists the changed files. It must never check out or run anything of the pull request.
name: entry files

on:
  workflow_run: # Public repositories block pull_request_target by default.
    workflows: [leaderboard, tests]
    types: [requested, completed]

permissions:
  contents: read
  statuses: write

concurrency:
  group: entry-files-${{ github.event.workflow_run.head_sha }}

jobs:
  files:
    if: github.event.workflow_run.event == 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 15
    env:
      HEAD_SHA: ${{ github.event.workflow_run.head_sha }}
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: ./.github/actions/install
      - shell: bash
        run: |
          git fetch --no-recurse-submodules origin "$HEAD_SHA"
          python leaderboard/check_pull_request.py "$HEAD_SHA" --files-only | tee "$GITHUB_STEP_SUMMARY"
      - name: Report to the pull request, which does not show this run
        if: ${{ !cancelled() }}
        env:
          GH_TOKEN: ${{ github.token }}
          STATE: ${{ job.status }}
        run: >-
          gh api "repos/$GITHUB_REPOSITORY/statuses/$HEAD_SHA" -f state="$STATE" -f context="entry files"
          -f target_url="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID"
