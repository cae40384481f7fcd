"""Out-of-fold features on Spark: each partition sums by fold, the driver merges, and each partition encodes itself.

It needs pyspark and Java, and gpu_mte on the executors.
"""

import pickle
from functools import reduce

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession, functions

from gpu_mte import TargetEncoder


def fit_transform(
    encoder: TargetEncoder, rows: DataFrame, target: str, fold_ids: str
) -> tuple[TargetEncoder, DataFrame]:
    """`fold_ids` must be the same on both passes, so derive it from the row's id, never from `rand()`."""
    unfitted = pickle.dumps(encoder)

    def sum_partition(batches):
        own = pickle.loads(unfitted)
        for batch in batches:
            own.partial_fit(batch, target, fold_ids=fold_ids)
        if hasattr(own, "n_features_in_"):  # A partition may be empty.
            yield pa.record_batch({"encoder": [pickle.dumps(own)]})

    parts = rows.mapInArrow(sum_partition, "encoder binary").toLocalIterator()
    fitted = reduce(TargetEncoder.merge, (pickle.loads(part.encoder) for part in parts))
    shared = rows.sparkSession.sparkContext.broadcast(fitted)

    def encode_partition(batches):
        for batch in batches:
            yield shared.value.transform(batch, fold_ids=fold_ids)

    schema = rows.withColumns(
        {name: functions.lit(0.0) for name in fitted.get_feature_names_out()[len(rows.columns) :]}
    )
    return fitted, rows.mapInArrow(encode_partition, schema.schema.toNullable())


def main() -> None:
    builder = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false")
    spark = (
        builder.config("spark.driver.host", "127.0.0.1").config("spark.driver.bindAddress", "127.0.0.1").getOrCreate()
    )
    visits = spark.range(100_000, numPartitions=3).selectExpr(
        "id",
        "pmod(hash(id, 1), 5000) AS user",
        "concat('site ', pmod(hash(id, 2), 30)) AS site",
        "pmod(hash(id, 3), 100) < 10 + pmod(hash(id, 2), 30) AS clicked",
        "pmod(hash(id), 5) AS fold",
    )
    encoder = TargetEncoder(["user", "site"], remainder="keep", n_jobs=1)
    _, features = fit_transform(encoder, visits, "clicked", "fold")
    features.show(3)

    on_spark, in_memory = features.toArrow(), encoder.fit_transform(visits.toArrow(), "clicked", fold_ids="fold")
    difference = max(abs(on_spark[name].to_numpy() - in_memory[name]).max() for name in ("user_mean", "site_mean"))
    print(f"Largest difference from fit_transform in memory: {difference:.1e}")
    spark.stop()


if __name__ == "__main__":
    main()
