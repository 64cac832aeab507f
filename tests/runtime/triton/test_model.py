"""What Triton's client cannot see, with a stand-in for the module that Triton gives its models."""

import importlib
import json
import queue
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from mdha import BackendError
from tests.runtime.server.conftest import eventually

from .server import write


@pytest.fixture
def model(demo, tmp_path, monkeypatch):
    utils = Mock()
    utils.Tensor.from_dlpack.return_value.as_numpy.return_value = np.arange(4)
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", utils)
    made = importlib.import_module("mdha.runtime.triton.backend").TritonPythonModel()
    del sys.modules["mdha.runtime.triton.backend"]
    (folder,) = write(tmp_path, demo)
    config = json.dumps({"parameters": {"backend": {"string_value": "cpu"}}})
    made.initialize({"model_config": config, "model_repository": str(folder), "model_version": "1", "model_name": "m"})
    yield made
    made.finalize()


def ask(model, **parameters):
    """Returns how many prompt tokens have come from the cache so far."""
    sent, body = queue.Queue(), json.dumps({"text_input": "The loop", "max_tokens": 1} | parameters)
    sender = SimpleNamespace(send=lambda response, flags: sent.put(response), is_cancelled=bool)
    answers = {
        "inputs": [],
        "parameters": body,
        "timeout": 0,
        "requested_output_names": [],
        "get_response_sender": sender,
    }
    model.execute([Mock(**{f"{name}.return_value": value for name, value in answers.items()})])
    sent.get(timeout=60)
    return model._registry.metrics.registry.get_sample_value("mdha_prefix_cache_hit_tokens_total", {"model": "m"})


def test_requests_that_name_different_users_share_nothing(model):
    assert [ask(model, **{name: x}) for name in ("cache_salt", "prompt_cache_key", "user") for x in "ab"] == [0] * 6
    assert [ask(model), ask(model, user="b")] == [0, 8]


def test_it_is_not_ready_while_its_back_end_fails(model, monkeypatch):
    assert model.is_ready() is True
    with monkeypatch.context() as patch:
        patch.setattr(model._worker.engine.pool, "run", Mock(side_effect=BackendError("lost")))
        ask(model)
        assert model.is_ready() is False
    eventually(model.is_ready)


def test_a_request_goes_over_the_models_own_settings(model, monkeypatch):
    engine = model._worker.engine
    monkeypatch.setattr(engine, "defaults", {"num_beams": 2, "suppress_tokens": [5], "temperature": 0.5})
    monkeypatch.setattr(engine, "requests", Mock(wraps=engine.requests))
    ask(model, suppress_tokens=[], bad_words_ids="[[6, 7]]")
    settings = engine.requests.call_args.args[1]
    assert (settings.num_beams, settings.temperature) == (2, 0)
    assert (settings.suppress_tokens, settings.bad_words_ids) == ((), ((6, 7),))
