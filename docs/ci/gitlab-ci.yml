# For .gitlab-ci.yml: measures each merge request against its base. It needs no token.
perf:
  image: python:3.12
  interruptible: true
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  variables:
    GIT_DEPTH: "0"
  before_script:
    # Your own lines go here. If your project is a package, install it with `pip install -e`.
    - pip install -r requirements.txt
  script:
    - case ",$CI_MERGE_REQUEST_LABELS," in *,perf-accepted,*) ACCEPT='*' ;; *) ACCEPT= ;; esac
    # The first is set where the pipeline runs on the result of the merge.
    - BASE=${CI_MERGE_REQUEST_TARGET_BRANCH_SHA:-$CI_MERGE_REQUEST_DIFF_BASE_SHA}
    - >-
      pytest --recbench-only --recbench-against="$BASE" --recbench-accept="$ACCEPT"
      --recbench-json=perf/results.json --recbench-markdown=perf/report.md
      --recbench-html=perf/report.html --junitxml=perf/junit.xml
  artifacts:
    when: always
    expose_as: performance report
    paths: [perf/]
    reports:
      junit: perf/junit.xml # shows each failure, with its causes, on the merge request
