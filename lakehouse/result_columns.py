"""Types and names under which a user's result prints rightly."""

import re
from itertools import count

import duckdb
from duckdb.sqltypes import VARCHAR, DuckDBPyType

_GARBLED = re.compile(r"\b(INTERVAL|TIMESTAMP_NS|TIME_NS|TIME WITH TIME ZONE|UHUGEINT|BIGNUM|BIT|VARIANT|GEOMETRY)\b")


def printable(kind: DuckDBPyType) -> DuckDBPyType:
    """With text in place of each type that Arrow or Python would garble."""
    if kind.id not in ("list", "array", "struct", "map"):
        return VARCHAR if kind.id != "enum" and _GARBLED.search(str(kind)) else kind
    before = {name: each for name, each in kind.children if isinstance(each, DuckDBPyType)}
    if (parts := {name: printable(each) for name, each in before.items()}) == before:
        return kind
    if kind.id == "struct":
        return duckdb.struct_type(parts)
    return duckdb.map_type(*parts.values()) if kind.id == "map" else duckdb.list_type(*parts.values())


def told_apart(names: list[str]) -> list[str]:
    """A join may give two columns one name, and a JSON object would keep only one of them."""
    different: list[str] = []
    for name in names:
        numbered = (f"{name}_{number}" for number in count(1) if f"{name}_{number}" not in (*names, *different))
        different.append(next(numbered) if name in different else name)
    return different
