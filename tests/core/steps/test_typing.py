import subprocess
import sys
from pathlib import Path

import pytest

SAMPLE = Path(__file__).with_name("typed_sample.py")


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_mypy_follows_types_through_shapes_and_rejects_mismatched_stages():
    """Under `strict`, an ignore comment on a line without an error is itself an error."""
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", str(SAMPLE)]
    checked = subprocess.run(command, cwd=SAMPLE.parents[3], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
