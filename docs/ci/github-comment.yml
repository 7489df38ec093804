# .github/workflows/perf-comment.yml: posts a gate's report on its pull request, also from a fork.
# It may write, so it runs none of the pull request's code, and treats the report as text.
name: perf-comment

on:
  workflow_run:
    workflows: [perf, perf-gpu]
    types: [completed]

permissions:
  actions: read
  pull-requests: write

jobs:
  comment:
    # However the gate ended, so that no earlier commit's report stays up.
    if: ${{ github.event.workflow_run.event == 'pull_request' }}
    runs-on: ubuntu-latest
    timeout-minutes: 5
    steps:
      - uses: actions/download-artifact@v7
        continue-on-error: true # the gate may have left none
        with:
          name: recbench
          path: perf
          run-id: ${{ github.event.workflow_run.id }}
          github-token: ${{ github.token }}
      - name: Post
        shell: bash
        env:
          GH_TOKEN: ${{ github.token }}
          CONCLUSION: ${{ github.event.workflow_run.conclusion }}
          HEAD: ${{ github.event.workflow_run.head_repository.owner.login }}:${{ github.event.workflow_run.head_branch }}
          HEAD_SHA: ${{ github.event.workflow_run.head_sha }}
          MARK: "<!-- recbench ${{ github.event.workflow_run.workflow_id }} -->"
          RUN_URL: ${{ github.event.workflow_run.html_url }}
        run: |
          api="repos/$GITHUB_REPOSITORY"
          # From GitHub's own record of the run: the artifact could name any pull request.
          number=$(gh api --method GET "$api/pulls" -f head="$HEAD" \
            --jq 'map(select(.head.sha == env.HEAD_SHA))[0].number // empty')
          if [ -z "$number" ]; then echo "The pull request has moved on."; exit 0; fi
          {
            echo "$MARK"
            if [ -s perf/report.md ]; then
              head -c 64000 perf/report.md
              printf '\n[The HTML report is among the artifacts of this run.](%s)\n' "$RUN_URL"
            else
              printf '### recbench: no report\n\n[The gate](%s) left no report for %s. It ended as: %s.\n' \
                "$RUN_URL" "$HEAD_SHA" "$CONCLUSION"
            fi
          } > comment.md
          earlier=$(gh api --paginate "$api/issues/$number/comments" \
            --jq '.[] | select(.user.type == "Bot" and (.body | startswith(env.MARK))) | .id' | tail -n 1)
          if [ -n "$earlier" ]; then
            gh api --silent --method PATCH "$api/issues/comments/$earlier" -F body=@comment.md
          else
            gh api --silent "$api/issues/$number/comments" -F body=@comment.md
          fi
