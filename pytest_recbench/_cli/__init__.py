"""The `recbench` command: what can be done without running a benchmark."""
