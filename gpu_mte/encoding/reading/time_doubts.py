"""Warnings about times that are probably mistakes."""

from gpu_mte.arrays import Array, namespace, to_host
from gpu_mte.encoding.reading.times import ROW_ORDER, Times
from gpu_mte.encoding.settings import Settings
from gpu_mte.encoding.statistics import KeyStatistic
from gpu_mte.encoding.time_settings import TimeRule
from gpu_mte.errors import DataWarning, warn

_FEWEST_ROWS = 10
_ROWS_SAMPLED = 1000
_FAR = 3
"""A time is far if it lies this many times the span of the others away from them."""
_LONG_WAIT = 10
"""In half-lives."""


def warn_of_far_time(times: Times) -> None:
    ticks, xp = times.ticks, namespace(times.ticks)
    if len(ticks) < _FEWEST_ROWS or times.type == ROW_ORDER:
        return
    sample = ticks[:: max(1, len(ticks) // _ROWS_SAMPLED)]
    earliest, latest, *others = to_host(xp.concatenate([ticks.min()[None], ticks.max()[None], sample])).tolist()
    skipped = 1 + len(others) // 200
    usual = sorted(others)[skipped:-skipped]
    span = usual[-1] - usual[0]
    for far, gap in ((latest, latest - usual[-1]), (earliest, usual[0] - earliest)):
        if gap > _FAR * span > 0 and len(set(usual)) >= _FEWEST_ROWS // 2:
            warn(
                f"{times.name!r} has the time {times.value(far)}, far from nearly all others, which run from "
                f"{times.value(usual[0])} to {times.value(usual[-1])}. If it is mistyped, correct or drop that row: "
                "one late time fades all other rows to nothing.",
                DataWarning,
            )
            return


def warn_of_long_wait(times: Times, n_rows: int, rule: TimeRule, settings: Settings, is_labelled: Array | None) -> None:
    """`is_labelled` flags the rows whose target counts, or is None for all."""
    if not settings.half_lives or settings.smooth == 0:
        return
    wait, cause = times.whole_ticks(rule.delay, "delay"), f"delay={rule.delay}"
    if times.label_ticks is not None:
        waits = times.label_ticks - times.ticks
        waits = waits if is_labelled is None else waits[is_labelled]
        if len(waits) and (shortest := waits.min().item()) > wait:
            wait, cause = shortest, f"the wait for {rule.label_time!r}"
    half_life = min(settings.half_lives, key=lambda span: span.length)
    age = wait * times.half_lives_per_tick(half_life)
    if age >= _LONG_WAIT and n_rows * 2.0**-age < 1:
        warn(
            f"With {cause}, a label is at least {age:,.0f} times half_life={half_life} old when it is first "
            "usable. So no label counts, and every row gets the prior. Lengthen the half-life.",
            DataWarning,
        )


def warn_of_rows_without_past(settings: Settings) -> None:
    if settings.prior is None and not all(isinstance(stat, KeyStatistic) for stat in settings.statistics):
        warn(
            "The first rows in time have no earlier label to go by, so their encodings are NaN. Set prior to a "
            "value that was expected beforehand, or leave those rows out of the model's training.",
            DataWarning,
        )
