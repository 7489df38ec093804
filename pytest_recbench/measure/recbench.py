"""The `recbench` fixture's value."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from pytest_recbench import values
from pytest_recbench.errors import RecbenchError, RecbenchWarning
from pytest_recbench.hooks.marker import Spec
from pytest_recbench.measure import conditions
from pytest_recbench.measure.custom import CustomFigure, attach, gather_figure
from pytest_recbench.measure.passes import Counts, Passes
from pytest_recbench.measure.step import Samples, Step, sparse_batch_sizes
from pytest_recbench.metrics import METRICS, Better, Kind, Limit
from pytest_recbench.results import BenchmarkResult, Measurement, RankResult
from pytest_recbench.stack.ranks import ratios

Limits = Mapping[str, Mapping[str, float]]
_Setup = Callable[[], object] | None


class Recbench:
    """Measures steps. All ranks must make the same calls, in the same order."""

    def __init__(self, spec: Spec, passes: Passes, smoke: bool) -> None:
        self.is_measuring = False
        self._spec = spec
        self._passes = passes
        self._min_steps = passes.errand.min_steps
        self._smoke = smoke
        self._measurements: list[Measurement] = []
        self._custom: dict[tuple[int, str], CustomFigure] = {}  # by measurement and name
        self._warned_of: set[str] = set()

    def __call__(
        self,
        fn: Callable[..., object],
        *args: Any,
        name: str | None = None,
        samples: Samples = None,
        setup: _Setup = None,
        inputs: Sequence[Any] | None = None,
        period: int | None = None,
        warmup: int | None = None,
        steps: int | None = None,
        limits: Limits | None = None,
    ) -> BenchmarkResult:
        """Time `fn(*args)` on all ranks, and return the stacked result, the same on each.

        Lazy outputs are waited for inside the timing, and `setup()` runs before each step,
        outside it. With `inputs`, the steps cycle through `fn(*args, item)`. With `period`, every
        pass covers whole periods. `limits={"qps": {"min": 1e5}}` overrides the marker's.

        The result covers one launch, so an `assert` on a timing is exposed to noise. A limit is
        not: it is confirmed on fresh launches.
        """
        samples = self._spec.samples if samples is None else samples
        step = Step(fn, args, samples, setup, inputs, period)
        (measurement,) = self._measure({name: step}, warmup, steps, self._limits(limits), True)
        self._measurements.append(measurement)
        return measurement.result

    def compare(
        self,
        variants: Mapping[str, Callable[..., object]],
        *args: Any,
        max_ratio: float | Mapping[str, float] | None = None,
        min_qps_ratio: float | Mapping[str, float] | None = None,
        name: str | None = None,
        samples: Samples | Mapping[str, Samples] = None,
        setup: _Setup | Mapping[str, _Setup] = None,
        inputs: Sequence[Any] | Mapping[str, Sequence[Any]] | None = None,
        period: int | Mapping[str, int] | None = None,
        warmup: int | None = None,
        steps: int | None = None,
        limits: Limits | None = None,
    ) -> dict[str, BenchmarkResult]:
        """Time variants in turns, and gate each as a ratio to the first. No baseline is needed.

        `max_ratio` bounds the median step time, and `min_qps_ratio` the QPS. These, and `samples`,
        `setup`, `inputs` and `period`, may be mappings by variant. Variants coexist in memory, so
        the results have no memory figures.
        """
        if not isinstance(variants, Mapping) or len(variants) < 2:
            raise RecbenchError("compare takes a mapping of two or more names to functions")
        labels = [_checked_name(label) for label in variants]
        prefix = "" if name is None else f"{_checked_name(name)}/"
        options = {"samples": samples, "setup": setup, "inputs": inputs, "period": period}
        by_variant = {key: _by_variant(key, value, labels) for key, value in options.items()}
        to_run: dict[str | None, Step] = {}
        for label, function in variants.items():
            own = {key: mapping.get(label) for key, mapping in by_variant.items()}
            own["samples"] = self._spec.samples if own["samples"] is None else own["samples"]
            to_run[prefix + label] = Step(function, args, **own)
        ratio_limits = _ratio_limits(labels, max_ratio, min_qps_ratio)
        marker_memory = [limit for limit in self._spec.limits if METRICS[limit.metric].is_memory]
        common = tuple(limit for limit in self._limits(limits) if limit not in marker_memory)
        notes = ("max_memory_mb does not apply to compare, whose variants coexist.",)

        measured = self._measure(to_run, warmup, steps, common, False)
        results = {}
        for label, measurement in zip(labels, measured, strict=True):
            metrics = {
                **measurement.result.metrics,
                **ratios(measurement.result, measured[0].result),
            }
            results[label] = replace(measurement.result, metrics=metrics)
            self._measurements.append(
                replace(
                    measurement,
                    result=results[label],
                    limits=common + tuple(ratio_limits[label]),
                    variant_of=prefix + labels[0],
                    anchors_limits=label == labels[0] and any(ratio_limits.values()),
                    notes=measurement.notes + (notes if marker_memory else ()),
                )
            )
        return results

    def record(
        self,
        name: str,
        value: float,
        *,
        better: Better = "higher",
        reduce: Literal["mean", "sum", "min", "max"] = "mean",
        weight: float = 1.0,
        min: float | None = None,
        max: float | None = None,
        tolerance: float | str | None = None,
        kind: Kind = "exact",
    ) -> float:
        """Gate a metric of your own, and return it as reduced over the ranks.

        It joins the latest measurement, or the next if none was taken yet; of a `compare`, the
        last variant. `weight` is this rank's weight in the mean. Give `kind="timing"` to a figure
        that depends on the machine.
        """
        self._refuse_inside_a_step("recbench.record")
        key = (len(self._measurements) - 1, _checked_name(name))
        if key in self._custom:
            raise RecbenchError(f"the metric {name!r} is recorded twice for one measurement")
        self._custom[key] = figure = gather_figure(
            self._passes.peers, name, value, better, reduce, weight, min, max, tolerance, kind
        )
        return figure.value

    def measure_body(self, body: Callable[[], object], fixtures: list[Any]) -> None:
        """For the plugin: time a test that does not use this fixture."""
        sizes = sparse_batch_sizes(fixtures)
        samples = self._spec.samples or (sizes.pop() if len(sizes) == 1 else None)
        step = Step(body, (), samples, None, None, None)
        made = self._passes.workload.batch_sizes

        def body_that_may_make_a_batch() -> object:
            step.function = body
            output = body()
            if samples is None and len(made) == 1:
                step.samples = list(made)
            return output

        step.function = body_that_may_make_a_batch
        self._measurements += self._measure({None: step}, None, None, self._spec.limits, True)

    def warn_if_set_up_is_timed(self, fixture: str) -> None:
        """For the plugin: called by the fixtures that build a workload."""
        if self.is_measuring and self._spec.whole_body and fixture not in self._warned_of:
            self._warned_of.add(fixture)
            warnings.warn(
                f"{fixture} is called in a body that is timed whole, so set-up is being timed. "
                "Call it in a fixture, or hand just the step to the recbench fixture.",
                RecbenchWarning,
                stacklevel=3,
            )

    def finish(self) -> list[Measurement]:
        """For the plugin: all measurements, with the user's metrics joined to them."""
        measurements = list(self._measurements)
        if self._custom and not measurements:
            size, device = self._passes.peers.world_size, self._passes.device.torch_device.type
            ranks = tuple(RankResult(rank, {}) for rank in range(size))
            measurements.append(
                Measurement(
                    BenchmarkResult(None, device, size, 0, {}, ranks),
                    self._passes.workload.describe([None] * size),
                    conditions.versions(uses_torchrec=bool(self._passes.workload.tables)),
                    self._spec.limits,
                    slowed_by=conditions.tracer(),
                )
            )
        for (index, _), figure in self._custom.items():
            measurements[index] = attach(measurements[index], figure)
        return measurements

    def _measure(
        self,
        to_run: Mapping[str | None, Step],
        warmup: int | None,
        steps: int | None,
        limits: tuple[Limit, ...],
        memory: bool,
    ) -> list[Measurement]:
        self._refuse_inside_a_step("recbench")
        for name in to_run:
            if name is not None:
                _checked_name(name)
            if any(earlier.result.name == name for earlier in self._measurements):
                which = "without a name" if name is None else f"named {name!r}"
                raise RecbenchError(f"this test has a measurement {which}: give each its own name=")
        counts = Counts(
            self._spec.warmup if warmup is None else values.whole_number("warmup", warmup, 0),
            self._spec.steps if steps is None else values.whole_number("steps", steps),
            max([self._min_steps, *(METRICS[limit.metric].min_steps for limit in limits)]),
            self._smoke,
        )
        self.is_measuring = True
        try:
            measurements = self._passes.run(to_run, counts, memory)
        finally:
            self.is_measuring = False
        if not self._measurements:
            self._custom = {(len(to_run) - 1, key[1]): each for key, each in self._custom.items()}
        return [replace(measurement, limits=limits) for measurement in measurements]

    def _refuse_inside_a_step(self, what: str) -> None:
        if self.is_measuring:
            raise RecbenchError(f"{what} was called inside a timed step: call it before or after")

    def _limits(self, given: Limits | None) -> tuple[Limit, ...]:
        given = {} if given is None else given
        example = 'limits must look like {"qps": {"min": 1e5}}'
        if not isinstance(given, Mapping) or not all(
            isinstance(b, Mapping) for b in given.values()
        ):
            raise RecbenchError(f"{example}, not {given!r}")
        limits = [limit for limit in self._spec.limits if limit.metric not in given]
        for metric, bounds in given.items():
            values.one_of("metric in limits:", metric, METRICS)
            for side, bound in bounds.items():
                values.one_of(f"bound for {metric}:", side, ("min", "max"))
                number = values.non_negative_number(f"the {side} of {metric}", bound)
                limits.append(Limit(metric, "min" if side == "min" else "max", number, "limits="))
        return tuple(limits)


def _checked_name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise RecbenchError(f"a name must be a string that is not empty, not {name!r}")
    return name


def _by_variant(what: str, value: Any, labels: Sequence[str]) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        return dict.fromkeys(labels, value)
    return {values.one_of(f"variant in {what}:", key, labels): each for key, each in value.items()}


def _ratio_limits(
    labels: list[str], max_ratio: object, min_qps_ratio: object
) -> dict[str, list[Limit]]:
    limits: dict[str, list[Limit]] = {label: [] for label in labels}
    for given, template in (
        (max_ratio, Limit("time_ratio", "max", 0, "max_ratio")),
        (min_qps_ratio, Limit("qps_ratio", "min", 0, "min_qps_ratio")),
    ):
        if isinstance(given, Mapping) and labels[0] in given:
            raise RecbenchError(
                f"{template.source} names {labels[0]!r}, which comes first and so is the reference"
            )
        for label, bound in _by_variant(template.source, given, labels[1:]).items():
            if bound is not None:
                number = values.positive_number(template.source, bound)
                source = f"{template.source}, against {labels[0]!r}"
                limits[label].append(template._replace(value=number, source=source))
    return limits
