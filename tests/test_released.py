"""A bundle and a checkpoint of each released format still open, whole. Never regenerate these files."""

from pathlib import Path

import pytest

from mdha.export import assert_parity
from mdha.runtime import load

RELEASED = sorted((Path(__file__).parent / "released").iterdir())


@pytest.mark.parametrize("folder", RELEASED, ids=lambda folder: folder.name)
def test_it_verifies_against_its_cases_and_its_checkpoint_on_the_tuned_path(folder):
    assert_parity(folder / "bundle", backend="cpu")
    assert_parity(folder / "bundle", folder / "checkpoint", backend="cpu")
    with load(folder / "bundle", "cpu") as model:
        assert {"fused attentions", "fused convolutions", "integer products"} <= model.engine.backend.rewrites.keys()
