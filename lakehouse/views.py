"""The views of views.sql, in the dialects of DuckDB and of Spark."""

import re
from pathlib import Path

from tracelake.core.storage import Storage
from tracelake.lakehouse.schemas import SCHEMAS

_TEXT = Path(__file__).with_name("views.sql").read_text()
_DEFINITIONS = dict(re.findall(r"^CREATE VIEW (\w+) AS\n(.*?);$", _TEXT, re.DOTALL | re.MULTILINE))
_DUCKDB = {"again": "UNION", "deep": "", "once": "MATERIALIZED", "unnest": "unnest"}
_DUCKDB |= {"slice": "list_slice", "repeat": "repeat", "false": "[false]"}
VIEWS = {name: select.format_map(_DUCKDB) for name, select in _DEFINITIONS.items()}
"""For DuckDB, each after those that it reads."""
# Spark's recursion has only UNION ALL, and stops at 100 levels unless it is told otherwise.
_SPARK = {"again": "UNION ALL", "deep": "MAX RECURSION LEVEL 1000000", "once": "", "unnest": "explode"}
_SPARK |= {"slice": "slice", "repeat": "array_repeat", "false": "false"}


def stored_name(table: str) -> str:
    return f"stored_{table}" if table in VIEWS else table


def spark_script(tables: Storage) -> str:
    root = tables.uri.replace("s3://", "s3a://", 1).replace("`", "``")
    selects = {stored_name(name): f"SELECT * FROM delta.`{root}/{name}`" for name in SCHEMAS}
    selects |= {name: select.format_map(_SPARK) for name, select in _DEFINITIONS.items()}
    statements = [f"CREATE OR REPLACE TEMPORARY VIEW {name} AS\n{select};\n" for name, select in selects.items()]
    return "\n".join(["SET spark.sql.cteRecursionRowLimit = -1;\n", *statements])
