"""Real databases, and ONNX Runtime. The rows are loaded by this code, so as not to depend on the package's."""

import os
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import duckdb
import numpy as np
import onnx
import onnxruntime
import psycopg
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

ERRORS = (duckdb.Error, sqlite3.Error, psycopg.Error)
_POSTGRES_TYPES = {
    "bool": "boolean",
    "int32": "integer",
    "int64": "bigint",
    "uint64": "numeric",
    "float": "real",
    "double": "double precision",
    "string": "text",
    "binary": "bytea",
    "date32": "date",
    "timestamp": "timestamp",
    "time64": "time",
    "duration": "interval",
    "decimal128": "numeric",
    "null": "text",
    "extension<arrow.uuid>": "uuid",
}
STAND_INS = {
    "string": (pa.string(), ""),
    "int64": (pa.int64(), -(2**63)),
    "double": (pa.float64(), np.nan),
    "float": (pa.float32(), np.nan),
}


def quoted(name):
    return '"' + name.replace('"', '""') + '"'


class Engine:
    def __init__(self, dialect, connection):
        self.dialect, self.connection = dialect, connection

    def create(self, name, table):
        execute = self.connection.execute
        execute(f"DROP TABLE IF EXISTS {quoted(name)}")
        if self.dialect == "duckdb":
            self.connection.register("incoming", table)
            execute(f"CREATE TABLE {quoted(name)} AS SELECT * FROM incoming")
            return
        rows = list(zip(*(column.to_pylist() for column in table.columns), strict=True))
        if self.dialect == "sqlite":
            execute(f"CREATE TABLE {quoted(name)} ({', '.join(map(quoted, table.column_names))})")
            rows = [
                [value if isinstance(value, int | float | bytes | None) else str(value) for value in row]
                for row in rows
            ]
            self.connection.executemany(
                f"INSERT INTO {quoted(name)} VALUES ({','.join('?' * table.num_columns)})", rows
            )
            return
        columns = ", ".join(f"{quoted(field.name)} {_postgres_type(field.type)}" for field in table.schema)
        execute(f"CREATE TABLE {quoted(name)} ({columns})")
        with self.connection.cursor().copy(f"COPY {quoted(name)} FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)

    def run(self, export):
        """The features, in the order of the first column, which is kept."""
        export.load(self.connection)
        return self.fetch(export)

    def fetch(self, export):
        cursor = self.connection.execute(export.query)
        assert [column[0] for column in cursor.description] == export.columns
        return np.array([row[1:] for row in sorted(cursor.fetchall(), key=lambda row: row[0])], dtype=float)

    def encode(self, encoder, rows, name="events"):
        self.create(name, rows.append_column("row", pa.array(range(len(rows)))))
        return self.run(encoder.to_sql(name, self.dialect, keep=["row"]))

    def check(self, encoder, rows, name="events", rtol=1e-12):
        expected = np.column_stack(encoder.transform(rows).columns)
        assert_allclose(
            self.encode(encoder, rows, name), expected, rtol=1e-6 if encoder.dtype == "float32" else rtol, atol=rtol
        )


def _postgres_type(type):
    name = str(type).removeprefix("large_").split("[")[0].split("(")[0]
    return "timestamptz" if getattr(type, "tz", None) else _POSTGRES_TYPES[name]


@contextmanager
def postgres():
    """A connection to a new server in a temporary folder, which listens on a socket there and nowhere else."""
    folders = [os.environ.get("PATH", ""), *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True))]
    if not (initdb := shutil.which("initdb", path=os.pathsep.join(folders))):
        pytest.skip("PostgreSQL is not installed")
    programs, user = Path(initdb).resolve().parent, "nobody" if os.geteuid() == 0 else None  # It refuses root.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # A socket's path must be short.
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [programs / program, "-D", f"{folder}/data", *arguments]
            done = subprocess.run(command, user=user, cwd=folder, capture_output=True, text=True, timeout=120)
            assert done.returncode == 0, done.stderr

        run("initdb", "--username=tester", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync")
        options = f"-k {folder} -p 5432 -c listen_addresses='' -c fsync=off -c timezone=Asia/Kolkata"
        run("pg_ctl", "start", "--wait", "--log", f"{folder}/log", "-o", options)
        try:
            with psycopg.connect(
                host=folder, port=5432, user="tester", dbname="postgres", autocommit=True
            ) as connection:
                yield connection
        finally:
            run("pg_ctl", "stop", "--mode=immediate")


def session_of(model):
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def run_onnx(model, rows):
    """The last output. Missing values are passed as the manual says."""
    session, rows, feed = session_of(model), pa.table(rows), {}
    for item in session.get_inputs():
        type, missing = STAND_INS[item.type.removeprefix("tensor(")[:-1]]
        name = item.name if item.name in rows.column_names else item.name.replace("_", " ")
        feed[item.name] = rows[name].cast(type, safe=False).fill_null(missing).to_numpy()[:, None]
    return session.run(None, feed)[-1]
