"""Holding results to their targets, and writing both as Markdown."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from benchmarks.gpu.results import Result, Results
from benchmarks.gpu.trace import KINDS
from benchmarks.gpu.workloads import AIOS, BEST, DEFAULTS, TITLES, Workload

MEMORY_TOLERANCE = 0.15
FIRST_LOSS_TOLERANCE = 0.0005
"""On the same weights only rounding differs. Random weights make any loss much the same, so it is tight."""
GRADIENT_TOLERANCE = 0.03
LATER_LOSS_TOLERANCE = 0.02
"""Updates spread the rounding, and LoRA's adapters start from other random numbers on each side."""


class Figure(NamedTuple):
    name: str
    value: float | None
    """None if a side that it needs has not run, or gave no such figure."""
    format: str
    least: float | None = None
    most: float | None = None
    needs: tuple[str, ...] = (AIOS,)
    any_size: bool = False
    """The target is about correctness, so it holds for a tiny model too."""

    @property
    def target(self) -> str:
        bounds = {"at least": self.least, "at most": self.most}
        return "".join(f"{word} {bound:{self.format}}" for word, bound in bounds.items() if bound is not None)

    def verdict(self, sides: Mapping[str, Result], tiny: bool) -> str:
        if not self.target:
            return ""
        if tiny and not self.any_size:
            return "not judged"
        if not sides.keys() >= set(self.needs):
            return "not run"
        least, most = self.least or -math.inf, math.inf if self.most is None else self.most
        return "met" if self.value is not None and least <= self.value <= most else "MISSED"


def figures(workload: Workload, sides: Mapping[str, Result]) -> Iterator[Figure]:
    ours = sides.get(AIOS, Result())
    yield Figure("tokens a second", ours.tokens_per_second, ",.0f", workload.least_tokens_per_second)
    yield Figure("MFU", ours.mfu, ".1%", workload.least_mfu)
    for peer in (BEST, DEFAULTS):
        if peer in sides or peer in workload.least_speedup:
            speedup = _ratio(ours.tokens_per_second, sides.get(peer, Result()).tokens_per_second)
            least = workload.least_speedup.get(peer)
            yield Figure(f"times as fast as {TITLES[peer]}", speedup, ".2f", least, needs=(AIOS, peer))
    yield from _agreement(workload, ours, sides.get(BEST, Result()))
    error = _difference(ours.estimated_memory_bytes, ours.peak_memory_bytes)
    yield Figure("error of `plan`'s memory estimate", error, ".1%", most=MEMORY_TOLERANCE)
    if workload.most_start_seconds:
        yield Figure(
            "seconds to step 1, all cached", ours.start_seconds, ".1f", most=workload.most_start_seconds
        )
    if workload.most_stall_seconds:
        stall = ours.seconds.get("checkpoint_stall")
        yield Figure("seconds of checkpoint stall", stall, ".2f", most=workload.most_stall_seconds)
    for phase in ("load", "last_checkpoint", "export"):
        yield Figure(f"seconds for {phase.replace('_', ' ')}", ours.seconds.get(phase), ".1f")


def _agreement(workload: Workload, ours: Result, best: Result) -> Iterator[Figure]:
    """How far aios is from TRL's best, which trains the same weights on the same rows and labels."""
    pairs = list(zip(ours.steps, best.steps, strict=False))

    def largest(name: str, differences: Sequence[float], style: str, most: float) -> Figure:
        return Figure(name, max(differences, default=None), style, None, most, (AIOS, BEST), any_size=True)

    counts = [abs(a.tokens - b.tokens) + abs(a.trained_tokens - b.trained_tokens) for a, b in pairs]
    losses = [abs(a.loss / b.loss - 1) for a, b in pairs]
    norms = [abs(a.grad_norm / b.grad_norm - 1) for a, b in pairs]
    yield largest("tokens and labels that differ from TRL's, any step", counts, ",.0f", 0)
    yield largest("loss against TRL's, step 1", losses[:1], ".3%", FIRST_LOSS_TOLERANCE)
    yield largest("loss against TRL's, any step", losses, ".3%", LATER_LOSS_TOLERANCE)
    if not workload.lora_rank:
        yield largest("gradient norm against TRL's, step 1", norms[:1], ".2%", GRADIENT_TOLERANCE)


def _ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above and below else None


def _difference(value: float | None, reference: float | None) -> float | None:
    return abs(value / reference - 1) if value and reference else None


def passed(workloads: Mapping[str, Workload], results: Results, tiny: bool) -> bool:
    """Whether no side has failed and no target is missed. What has not run counts for neither."""
    return not any(
        any(result.failure for result in sides.values())
        or any(figure.verdict(sides, tiny) == "MISSED" for figure in figures(workloads[name], sides))
        for name, sides in results.items()
    )


def describe(result: Result) -> str:
    """One side's result in a few lines."""
    lines = []
    if result.timed_steps:
        rates = [step.tokens_per_second for step in result.timed_steps]
        mfu = f"; MFU {result.mfu:.1%}" if result.mfu else ""
        lines.append(
            f"{result.tokens_per_second:,.0f} tokens a second ({min(rates):,.0f} to {max(rates):,.0f}){mfu}"
        )
    if result.steps:
        lines.append("losses: " + " ".join(f"{step.loss:.4f}" for step in result.steps))
    memory = {"peak": result.peak_memory_bytes, "estimated": result.estimated_memory_bytes}
    seconds = {**result.seconds, "to step 1, all cached": result.start_seconds}
    details = {
        "GiB": [f"{name} {size / 2**30:.2f}" for name, size in memory.items() if size],
        "seconds": [f"{name} {time:.2f}" for name, time in seconds.items() if time is not None],
        "path": [f"{name}={value}" for name, value in result.path.items()],
    }
    lines += [f"{title}: {', '.join(parts)}" for title, parts in details.items() if parts]
    if result.profile:
        lines += [f"other: {share:.1%} {name[:120]}" for name, share in result.profile.largest_other.items()]
    if result.failure:
        lines.append(f"FAILED: {result.failure}")
    return "\n".join(f"  {line}" for line in lines)


def tables(workloads: Mapping[str, Workload], results: Results, tiny: bool) -> str:
    """The figures beside their targets, where a step's time goes, the machines, and the sides that failed."""
    targets, profiles, notes = [], [], {}
    for name, sides in results.items():
        title = workloads[name].title
        for figure in figures(workloads[name], sides):
            value = "-" if figure.value is None else f"{figure.value:{figure.format}}"
            targets.append([title, figure.name, value, figure.target, figure.verdict(sides, tiny)])
        if AIOS in sides and (profile := sides[AIOS].profile):
            profiles.append([title, *(f"{profile.shares[kind]:.1%}" for kind in KINDS)])
        for side, result in sides.items():
            notes[f"Measured on {result.machine}."] = None
            if result.failure:
                notes[f"FAILED: {title}, {TITLES[side]}."] = None
    parts = [_markdown(["work", "figure", "measured", "target", ""], targets)]
    if profiles:
        parts.append(_markdown(["where a step's time goes", *KINDS], profiles))
    return "\n\n".join([*parts, "\n".join(notes)])


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
