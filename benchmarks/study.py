"""`compare_encodings` on the IMDB and amazon tables: `python -m benchmarks.study`."""

from pathlib import Path

from benchmarks import tables
from gpu_mte import compare_encodings


def main(out: Path = Path("benchmark-results")) -> None:
    from matplotlib.figure import Figure

    movies, requests = tables.load("imdb").frame, tables.load("amazon")
    others = ["Year", "Runtime (Minutes)", "Revenue (Millions)", "Metascore"]
    jobs = {
        "IMDB, Rating above 7": (
            movies[["Genre", "Director", *others]],
            movies["Rating"] > 7,
            ["Genre", "Director"],
        ),
        "amazon": (requests.frame[requests.categorical], requests.frame[requests.target], None),
    }
    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, (name, (X, y, columns)) in zip(figure.subplots(1, 2), jobs.items(), strict=True):
        study = compare_encodings(X, y, columns=columns)
        print(f"\n{name}: {study.metric}\n{study.scores.round(3).to_string(index=False)}")
        study.plot(axes).set_title(name)
    figure.axes[0].get_legend().remove()
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "study.png", dpi=90)


if __name__ == "__main__":
    main()
