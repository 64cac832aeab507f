import threading

import pytest

from mdha import ParityError
from mdha.cli import progress
from mdha.cli.export import export
from mdha.export import export as pipeline
from tests.support import models


def test_a_pipe_gets_each_stage_once_and_the_time_left_while_one_lasts(monkeypatch):
    lines, now, beaten = [], [0.0], threading.Semaphore(0)

    class Pipe:
        isatty = flush = staticmethod(lambda: False)

        def write(self, line):
            lines.append(line)
            if line in ("Tracing: 01:10 so far\n", "Training, loss 1: 25%, about 01:30 left\n"):
                beaten.release()

    monkeypatch.setattr("sys.stderr", Pipe())
    monkeypatch.setattr(progress, "LINE_SECONDS", 0.01)
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    with progress.progress_bar() as report:
        report("Tracing", 0, 0)
        now[0] = 70
        assert beaten.acquire(timeout=30)
        report("Training, loss 2", 0, 8)
        now[0] = 100
        report("Training, loss 1", 2, 8)
        while not any("left" in line for line in lines):
            assert beaten.acquire(timeout=30)
    assert [line for line in lines if ":" not in line] == ["Tracing\n", "Training, loss 2\n"]


def test_the_time_left_runs_down_during_a_long_piece_of_work(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    stage, shown = progress._Stage(), []
    for now[0], done in ((0, 0), (30, 1), (90, 1), (150, 1)):
        stage.update("Running", done, 4)
        shown.append(stage.timing())
    assert shown[1:] == ["25%, about 01:30 left", "25%, about 00:30 left", "25%, 02:30 so far"]


def test_tracing_is_reported_as_tracing(tmp_path, monkeypatch):
    stages = []

    def trace(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("mdha.export.tasks.generate.derive_for_all_lengths", trace)
    with pytest.raises(KeyboardInterrupt):
        pipeline(models.decoder(layers=1), tmp_path / "b", progress=lambda stage, *_: stages.append(stage))
    assert stages[0] == "Loading the model" and stages[-1].startswith("Tracing")


def test_a_failed_gate_keeps_its_report_beside_the_bundle_that_it_did_not_write(tmp_path):
    models.decoder(layers=1, max_length=8).save(tmp_path / "m")
    with pytest.raises(ParityError, match=r"the report is in .*v1\.2\.failed\.html"):
        export(str(tmp_path / "m"), tmp_path / "v1.2", tolerance=["error=0"])
    assert "<title>mdha parity" in (tmp_path / "v1.2.failed.html").read_text() and not (tmp_path / "v1.2").exists()
