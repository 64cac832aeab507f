"""Taking engines over from one folder to a bundle that is being written."""

import os
import shutil
from pathlib import Path

from ...bundle.files import Bundle
from .records import damage, read_records, staleness


def copy_engines(source: Path, bundle: Bundle) -> list[str]:
    """Copies the engines of the bundle at `source` that fit `bundle`. Returns why each other one does not."""
    old, left = Bundle(source, bundle.manifest), []
    for record in read_records(old, strict=False):
        names = [os.path.basename(name) for name in (*record.plans.values(), f"{record.name}.json")]
        if (bundle.path / "engines" / names[-1]).exists() or not (source / "engines" / names[-1]).exists():
            continue
        if problem := staleness(record, bundle) or damage(record, old):
            left.append(f"the engine {record.name} {problem}")
            continue
        (bundle.path / "engines").mkdir(exist_ok=True)
        for name in names:
            file = source / "engines" / name
            copy = shutil.copyfile(file, bundle.path / "engines" / name)
            os.utime(copy, ns=(file.stat().st_atime_ns, file.stat().st_mtime_ns))  # The newest engine is preferred.
    return left
