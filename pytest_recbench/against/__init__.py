"""The other side of `--recbench-against`: the base's files, and a pytest that starts its ranks."""
