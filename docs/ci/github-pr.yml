# .github/workflows/perf.yml: measures each pull request against its base, on a hosted runner.
# It needs no secret and no write access, so it runs for forks. github-comment.yml posts its report.
name: perf

on:
  pull_request:
    types: [opened, synchronize, reopened, labeled, unlabeled]

permissions:
  contents: read

concurrency:
  group: perf-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 2 # the merge of the pull request, and its first parent: the base
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        # Your own lines go here. If your project is a package, install it with `pip install -e`.
        run: pip install -r requirements.txt
      - name: Measure
        env:
          # Only people with triage rights can set a label.
          ACCEPT: ${{ contains(github.event.pull_request.labels.*.name, 'perf-accepted') && '*' || '' }}
        run: >-
          pytest --recbench-only --recbench-against=HEAD^1 --recbench-accept="$ACCEPT"
          --recbench-json=perf/results.json --recbench-markdown=perf/report.md
          --recbench-html=perf/report.html
      - name: Show the report
        if: ${{ !cancelled() && hashFiles('perf/report.md') != '' }}
        run: cat perf/report.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: recbench
          path: perf/
