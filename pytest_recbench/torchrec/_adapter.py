"""What measuring needs to know about TorchRec."""

from __future__ import annotations

import sys

from torchrec.distributed.types import Awaitable

from pytest_recbench.torchrec import _inspection, _workarounds


class TorchRecAdapter:
    watching = staticmethod(_workarounds.watching_sharded_modules)
    batch_sizes = staticmethod(_inspection.batch_sizes)
    plan_of = staticmethod(_inspection.plan_of)

    def is_awaitable(self, kind: type) -> bool:
        return issubclass(kind, Awaitable)

    def versions(self) -> dict[str, str]:
        modules = {
            "torchrec": sys.modules.get("torchrec.version") or sys.modules["torchrec"],
            "fbgemm_gpu": sys.modules.get("fbgemm_gpu"),
        }
        return {
            name: str(version)
            for name, module in modules.items()
            if (version := getattr(module, "__version__", None))
        }
