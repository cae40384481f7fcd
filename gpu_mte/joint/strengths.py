"""`smooth="bayes"` for a joint model: a strength for each term, as in a model with crossed random effects.

A term's strength is Var(error) / Var(its effects). The likelihood is highest where Var(its effects) is the sum of
their squares over the term's degrees of freedom (MacKay's fixed point). Counting those for each term alone would
count what keys share twice, and shrink a key away in favour of its crosses. So the solver also fits a made-up target
whose true effects are random signs: how much of a term's signs it recovers is that term's degrees of freedom
(Hutchinson's estimate of a trace).
"""

from collections.abc import Sequence

from gpu_mte.arrays import Array, namespace, to_host

MOST_UPDATES = 16
SETTLED = 0.1
"""Updates end once no strength changes by more than this share."""
LARGEST_STEP = 4.0
WEAKEST = 0.1
USUAL = 100.0
"""Each term is taken to have one more effect, of the size that this strength implies. It steadies few-valued keys."""


class Strengths:
    """The estimate for one model, whose target has a variance of one. Strengths are host arrays, one for each span."""

    def __init__(self, spans: Sequence[slice], variation: Array, total_weight: float, signs: Array) -> None:
        """`variation` is the diagonal of the centred X'WX."""
        self._spans, self._variation, self._total_weight, self._signs = spans, variation, total_weight, signs
        self._n_updates, self.is_settled = 0, False

    def first_guess(self, goals: Array) -> Array:
        """By the method of moments, for each term as if it were alone."""
        is_used = self._variation > 1e-9 * self._total_weight / len(self._variation)
        between = (goals**2).sum(axis=0) * is_used / (self._variation + ~is_used)
        excess, exposure = self._by_term(between - is_used, self._variation)
        return ((exposure + USUAL) / (excess.clip(0) + 1)).clip(1, 1000)

    def improve(self, strengths: Array, effects: Array, explained: float) -> Array:
        """`effects` has a row for each target column, then one for the signs. `explained` is a sum of squares."""
        xp = namespace(effects)
        squares, recovered = self._by_term((effects[:-1] ** 2).sum(axis=0), effects[-1] * self._signs)
        parts = [self._variation[span] for span in self._spans]
        alone = [(part / (part + strength)).sum() for part, strength in zip(parts, strengths.tolist(), strict=True)]
        most = to_host(xp.stack(alone))
        freedom = recovered.clip(0.2 * most, most)  # One draw of signs is a noisy count.

        error = max(1 - explained / self._total_weight, 1e-12)
        better = (freedom + 1) / (squares / error + 1 / USUAL)
        better = better.clip(WEAKEST, max(2 * USUAL, self._total_weight))
        better = better.clip(strengths / LARGEST_STEP, strengths * LARGEST_STEP)
        self._n_updates += 1
        self.is_settled = self._n_updates == MOST_UPDATES or bool((abs(better / strengths - 1) < SETTLED).all())
        return better

    def _by_term(self, *tables: Array) -> Array:
        sums = [table[span].sum() for table in tables for span in self._spans]
        return to_host(namespace(tables[0]).stack(sums)).reshape(len(tables), -1)
