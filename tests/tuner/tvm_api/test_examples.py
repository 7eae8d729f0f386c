import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"
LAST_WORDS = {
    "exchange_database.py": "Stock TVM applied",
    "metaschedule_script.py": "Best of 8 trials",
    "tune_kernel.py": "Best: {'rows'",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.py")))
def test_it_runs(name, tmp_path):
    command = [sys.executable, EXAMPLES / name, tmp_path / "work"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert LAST_WORDS[name] in done.stdout
