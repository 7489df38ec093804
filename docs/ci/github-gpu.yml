# .github/workflows/perf-gpu.yml: gates on the stored baselines, on a GPU runner of your own.
name: perf-gpu

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: perf-gpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gate:
    runs-on: [self-hosted, linux]
    timeout-minutes: 60
    # A fork's code would run on your machine. In the repository's Actions settings, require
    # approval for all outside contributors, and use a runner that is reset after each job.
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # the history shows which test files were renamed
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        # requirements.txt names pytest-recbench with its extra [torchrec].
        run: pip install -r requirements.txt torch==2.13.0 fbgemm-gpu==1.8.0 torchrec==1.8.0
      - name: Measure
        env:
          DEVICE: cuda
        # Five launches each, so that `recbench accept results.json` makes sound baselines.
        run: >-
          pytest --recbench-only --recbench-device="$DEVICE" --recbench-require=timing,exact
          --recbench-fail-on=regressed,changed,missing
          --recbench-min-launches=5 --recbench-json=perf/results.json
          --recbench-markdown=perf/report.md --recbench-html=perf/report.html
          --recbench-export=github-annotations=perf/annotations.txt
      - name: Show the report
        if: ${{ !cancelled() && hashFiles('perf/report.md') != '' }}
        run: |
          cat perf/report.md >> "$GITHUB_STEP_SUMMARY"
          cat perf/annotations.txt # marks the guilty lines
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: recbench
          path: perf/
