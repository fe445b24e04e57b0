from pathlib import Path

import pytest

from tracelake.environments.repo_remediation.environment import RepoRemediation
from tracelake.sandbox.registry import code_version


@pytest.mark.parametrize("name", ["verifier.py", "probing.py", "repository.py", "jailed.py"])
def test_a_verifiers_version_covers_the_code_that_it_shares(monkeypatch, name):
    verifier, read = RepoRemediation.verifier_type, Path.read_bytes
    before = code_version(verifier)
    monkeypatch.setattr(Path, "read_bytes", lambda file: read(file) + b"#" * (file.name == name))
    assert code_version.__wrapped__(verifier) != before
