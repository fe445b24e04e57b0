import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "gpu.py"
# A machine with a GPU may have none of the libraries that only recording and querying need.
WITHOUT = """
import runpy, sys
sys.modules.update(dict.fromkeys("cedarpy cryptography deltalake duckdb fastapi kafka pyarrow".split()))
sys.argv.pop(0)
sys.path.insert(0, sys.argv[0].rpartition("/")[0])
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_the_gpu_benchmark_passes_its_checks_small_with_only_the_model_libraries():
    command = [sys.executable, "-c", WITHOUT, SCRIPT, "--size", "small", "--json"]
    figures = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert len(figures["checks"]) >= 6 and all(figures["checks"].values())
