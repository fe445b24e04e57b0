"""Whether real Spark, through `tracelake views`, gives the rows that `tracelake sql` does. Exits 1 if it does not.

The home is the tests' stored bundle, which has re-scores, a withdrawal and a release, with imported traces added and
one of them purged. `--home` compares a home of your own. It needs Java 17 and Maven. `ratio` is the share of the
tables and views that agree.
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from pyarrow import parquet
from support import common, peers

from tracelake.ingest.importing import import_paths
from tracelake.ingest.lakes import open_lake
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.schemas import SCHEMAS
from tracelake.lakehouse.views import VIEWS, spark_script
from tracelake.replay.corrections.purging import plan_purge, record_purge
from tracelake.stream.home import Home
from tracelake.training.bundle import open_bundle

SPARK, DELTA = "pyspark==4.2.0", "io.delta:delta-spark_4.2_2.13:4.4.1"
POM = """<project><modelVersion>4.0.0</modelVersion><groupId>x</groupId><artifactId>x</artifactId><version>1</version>
<dependencies><dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>
</dependencies></project>"""
COPY_JARS = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"


def fill(lake: Lake, scratch: Path) -> None:
    open_bundle(lake.home, Path(__file__).parents[1] / "tests" / "stored" / "bundle-format-1.zip", trust=True)
    lines = (
        {"messages": [{"role": "user", "content": "é"}, {"role": "assistant", "content": f"{n}"}], "score": n}
        for n in range(3)
    )
    (file := scratch / "chat.jsonl").write_text("\n".join(map(json.dumps, lines)))
    import_paths(lake, [file], common.note)
    import_paths(lake, [file], common.note, "later", "train")
    record_purge(lake, plan_purge(lake, "reward = 2", []), "to have one")


def jars(folder: Path) -> Path:
    """By Maven, which unlike Spark's own resolver follows the user's mirror settings."""
    if not (folder / "jars").is_dir():
        (folder / "pom.xml").write_text(POM.format(*DELTA.split(":")))
        options = ["-DoutputDirectory=jars", "-DincludeGroupIds=io.delta,io.unitycatalog", "--strict-checksums"]
        subprocess.run(
            ["mvn", "--batch-mode", "--quiet", COPY_JARS, *options], cwd=folder, check=True, stdout=sys.stderr
        )
    return folder / "jars"


def as_multiset(rows: list[dict]) -> Counter:
    return Counter(json.dumps(row, sort_keys=True, default=str) for row in rows)


if __name__ == "__main__":
    chosen = common.options(__doc__, home="")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        lake = open_lake(stack.enter_context(Home(Path(chosen.home or scratch / "home"))))
        if not chosen.home:
            fill(lake, scratch)
        lake.refresh()
        (scratch / "views.sql").write_text(spark_script(lake.home.tables))
        names, peer = sorted({*SCHEMAS, *VIEWS}), peers.installed(SPARK)
        side = Path(__file__).with_name("support") / "spark_side.py"
        subprocess.run([peer / "python", side, jars(peer.parent), *names], cwd=scratch, check=True, stdout=sys.stderr)
        figures = {}
        for name in names:
            ours, theirs = lake.query(f"FROM {name}"), parquet.read_table(scratch / "answers" / name).to_pylist()
            figures[name] = {"rows": len(ours), "same": as_multiset(ours) == as_multiset(theirs)}
    agreeing = sum(each["same"] for each in figures.values())
    common.report(chosen, {"tables": figures, "ratio": agreeing / len(figures)})
    sys.exit(0 if agreeing == len(figures) else 1)
