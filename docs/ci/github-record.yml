# .github/workflows/perf-record.yml: on request, records baselines on the GPU runner, and pushes
# them to a new branch. For a fork, run `recbench accept` on the gate's results.json instead.
name: perf-record

on:
  workflow_dispatch:
    inputs:
      tests:
        description: "Which benchmarks, as for pytest -k. Empty: all."
        type: string

permissions:
  contents: read

jobs:
  record:
    runs-on: [self-hosted, linux]
    timeout-minutes: 120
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
      - name: Record
        env:
          DEVICE: cuda
          TESTS: ${{ inputs.tests }}
        run: >-
          pytest --recbench-only --recbench-device="$DEVICE" --benchmark-update-baselines -k "$TESTS"
          --recbench-markdown=perf/report.md --recbench-html=perf/report.html
      - name: Pack the change
        if: ${{ !cancelled() && hashFiles('perf/report.md') != '' }}
        run: |
          cat perf/report.md >> "$GITHUB_STEP_SUMMARY"
          git add baselines
          git diff --cached > perf/baselines.patch
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: recbench
          path: perf/

  # Apart, so that no test runs with a token that can write.
  push:
    needs: record
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v6
      - uses: actions/download-artifact@v7
        with:
          name: recbench
          path: perf
      - name: Push
        run: |
          if [ ! -s perf/baselines.patch ]; then echo "No baseline changed."; exit 0; fi
          git apply --index --include='baselines/*' perf/baselines.patch
          git -c user.name='github-actions[bot]' \
            -c user.email='41898282+github-actions[bot]@users.noreply.github.com' \
            commit -m "Record performance baselines"
          git push origin "HEAD:refs/heads/baselines-$GITHUB_RUN_ID"
          echo "Merge the branch baselines-$GITHUB_RUN_ID into $GITHUB_REF_NAME." >> "$GITHUB_STEP_SUMMARY"
