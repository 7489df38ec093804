import pytest


def pytest_itemcollected(item):
    # These tests hold for TorchRec on CPU, also on a machine that has GPUs.
    if "multi_gpu" in item.fixturenames or "recbench" in item.fixturenames:
        item.add_marker(pytest.mark.multi_gpu(device="cpu", timeout=240))
