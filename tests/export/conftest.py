import sqlite3
from contextlib import closing

import duckdb
import pytest

from tests.export.engines import Engine, postgres


@pytest.fixture(
    scope="session", params=["duckdb", "sqlite", pytest.param("postgres", marks=pytest.mark.xdist_group("postgres"))]
)
def engine(request):
    """Each database. Its time zone is not UTC, which no result may depend on."""
    opened = {
        "duckdb": lambda: duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False}),
        "sqlite": lambda: closing(sqlite3.connect(":memory:")),
        "postgres": postgres,
    }
    with opened[request.param]() as connection:
        if request.param == "duckdb":
            connection.execute("SET TimeZone = 'Asia/Kolkata'")
        yield Engine(request.param, connection)
