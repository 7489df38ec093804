"""Workloads for TorchRec. No other folder imports it."""
