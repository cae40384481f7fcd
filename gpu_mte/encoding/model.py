"""Encoding rows from a fitted state."""

from collections.abc import Callable, Hashable, Sequence

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends.protocol import Backend
from gpu_mte.data.frames import Frame
from gpu_mte.encoding.keys import find_column, rows_to_blank
from gpu_mte.encoding.output import Layout, Sheet
from gpu_mte.encoding.schema import ALL_ROWS, Key
from gpu_mte.encoding.state import State
from gpu_mte.encoding.statistics import Baseline, Evidence
from gpu_mte.encoding.strength import choose_strength
from gpu_mte.encoding.summary import Summary, leave_folds_out
from gpu_mte.encoding.targets import fixed_priors


class Model:
    """A state with its priors and strengths worked out, on the host or on the device. Read-only once built."""

    def __init__(self, state: State, backend: Backend) -> None:
        self.state = state = state.on(backend)
        priors = fixed_priors(state.settings, state.targets)
        overalls = [_usable(summary, backend) for summary in state.sums[ALL_ROWS].summaries]
        baselines = [
            Baseline(overall.map(lambda part: part[0]), False, None if prior is None else backend.asarray(prior))
            for overall, prior in zip(overalls, priors, strict=True)
        ]

        def prepare(key: Key) -> list[Evidence]:
            unused = slice(state.settings.first_used_code(len(key)))
            prepared = []
            for summary, overall, baseline in zip(state.sums[key].summaries, overalls, baselines, strict=True):
                table = _usable(summary, backend)
                strength = choose_strength(state.settings.smooth, [(table, overall)], baseline.prior.shape, backend)
                if bool(table.n[unused].any()):
                    table = table.map(lambda part: part.copy())
                    table.clear(unused)
                prepared.append(Evidence(table, None, None, baseline, strength))
            return prepared

        keys = [key for key in state.sums if key != ALL_ROWS]
        self.evidence = dict(zip(keys, backend.map(prepare, keys), strict=True))

    def encode(self, frame: Frame, backend: Backend, folds: Array | None = None) -> Sheet:
        """`folds` is for a state that has them."""
        schema, settings = self.state.schema, self.state.settings
        sheet = self._sheet(schema.output_keys, settings.stats, schema.parents, frame.n_rows, settings.dtype, backend)
        blanks = {}

        def write(key: Key, codes: Array) -> None:
            self._write(sheet, key, codes, folds)
            if len(key) == 1 and (flags := rows_to_blank(codes, settings)) is not None:
                blanks[key[0]] = flags

        self.each_key(frame, backend, write)
        sheet.blank(blanks)
        return sheet

    def each_key(self, frame: Frame, backend: Backend, use: Callable[[Key, Array], None]) -> None:
        """Call `use` with the rows' codes for each column and then each cross, without holding them all."""
        state, schema = self.state, self.state.schema
        names = schema.match(frame)
        parents: dict[Hashable, Array] = dict.fromkeys(schema.parents)

        def code_column(name: Hashable) -> None:
            codes = find_column(state.vocabularies[name], frame.column(names[name]), state.settings, backend)
            if name in parents:
                parents[name] = codes
            use((name,), codes)

        def code_cross(key: Key) -> None:
            use(key, state.crosses[key].find([parents[name] for name in key], backend))

        backend.map(code_column, schema.read_columns)
        backend.map(code_cross, schema.crosses)

    def table(self, key: Key, stats: Sequence[str], backend: Backend) -> Array:
        """On the host, (output columns, codes) in float64: the encodings of each code, before any "nan" policy."""
        size = len(self.state.sums[key].counts)
        parents = key if len(key) > 1 else ()
        sheet = self._sheet([key], stats, parents, size, "float64", backend)
        if parents:
            for name, codes in zip(key, self.state.crosses[key].column_codes(), strict=True):
                self._write(sheet, (name,), backend.asarray(codes), None)
        self._write(sheet, key, backend.xp.arange(size, dtype="int32"), None)
        return to_host(sheet.block)

    def _sheet(
        self,
        keys: Sequence[Key],
        stats: Sequence[str],
        parents: Sequence[Hashable],
        n_rows: int,
        dtype: str,
        backend: Backend,
    ) -> Sheet:
        return Sheet(Layout(keys, stats, self.state.targets), parents, self.state.settings, n_rows, dtype, backend)

    def _write(self, sheet: Sheet, key: Key, codes: Array, folds: Array | None) -> None:
        if len(codes):
            sheet.write_counts(key, self.state.sums[key].counts, self.state.sums[ALL_ROWS].counts, codes)
            for number, evidence in enumerate(self.evidence[key]):
                sheet.write(key, number, evidence.at(codes, folds))


def _usable(summary: Summary, backend: Backend) -> Summary:
    if summary.sums.shape[1] == 1:
        return summary
    return leave_folds_out(summary.map(lambda part: part.copy()), backend)[0]
