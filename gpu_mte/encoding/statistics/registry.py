"""The statistics that `stats` can name. Each is tried once as it is registered."""

from collections.abc import Sequence

import numpy as np

from gpu_mte.encoding.accumulators.summary import Summary
from gpu_mte.encoding.statistics.base import DerivedStatistic, KeyStatistic, Statistic, TargetStatistic
from gpu_mte.encoding.statistics.evidence import Activity, Baseline, Evidence

REGISTERED: dict[str, type[Statistic]] = {}


def register(*classes: type[Statistic]) -> None:
    for cls in classes:
        try:
            statistic = cls.called(cls.name, [cls.name])
            if isinstance(statistic, KeyStatistic):
                _try_on_one_row(statistic)
            else:
                _try_on_an_unknown_key(statistic)
        except KeyError as error:
            raise TypeError(f"{cls.__name__} reads {error}, so it must list that in its accumulators.") from error
        except (AttributeError, TypeError) as error:
            raise TypeError(f"The statistic {cls.__name__} is incomplete: {error}.") from error
        if REGISTERED.setdefault(cls.name, cls) is not cls:
            raise TypeError(f"There is a statistic called {cls.name!r} already. Give {cls.__name__} another name.")


def find_statistic(name: str, all_names: Sequence[str]) -> Statistic | None:
    return next(filter(None, (cls.called(name, all_names) for cls in REGISTERED.values())), None)


def _try_on_one_row(statistic: KeyStatistic) -> None:
    if statistic.formula(Activity(**{name: np.ones(1) for name in statistic.reads})) is None:
        raise TypeError("its formula needs a field of Activity that `reads` does not list")


def _try_on_an_unknown_key(statistic: Statistic | None) -> None:
    source = statistic.source if isinstance(statistic, DerivedStatistic) else statistic
    if not isinstance(source, TargetStatistic):
        raise TypeError("it is no TargetStatistic, DerivedStatistic or KeyStatistic")
    parts = {kind: np.full((1, 1, kind.width("continuous")), kind.empty) for kind in source.accumulators}
    table = Summary(np.zeros((1, 1, 2)), parts)
    baseline = Baseline(table.map(lambda part: part[0]), False, None, "continuous", 1.0)
    source.without_rows(baseline)
    toward = np.full((1, 1), 0.25)
    if not np.array_equal(source.formula(Evidence(table, None, None, baseline, np.ones((1, 1))), toward), toward):
        raise TypeError("its formula does not give `toward` to a category without rows")
