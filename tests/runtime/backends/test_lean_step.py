"""What a step costs on a GPU, counted in the stand-ins."""

import numpy as np
import pytest
import tensorrt_rtx as trt
import torch

from mdha.runtime import load
from mdha.runtime.bundle.files import open_bundle
from mdha.runtime.engine.sampler import Sampler
from mdha.runtime.engine.settings import SamplingParams
from mdha.runtime.graph.editing import nodes_of
from mdha.runtime.lowering.gpu.cuda import lower_for_cuda
from mdha.runtime.state.shortlist import Shortlist, holds
from mdha.runtime.state.slots import Feed
from tests.support import models
from tests.support.bundles import RELEASED
from tests.support.fake_tensorrt import replay_of
from tests.support.models import close, full_pass

VOCAB, ROWS = 3000, 16
TIED_FIRST, TIED_AT_THE_CUT = [7, 1500, 2999], list(range(100, 2900, 40))


def ids(count, seed=0):
    return models.ids(count, seed, VOCAB)


@torch.no_grad()
def with_ties():
    """Three ids tie where the likeliest usually lies, and 70 where the 256th does."""
    model = models.decoder(layers=1, vocab_size=VOCAB)
    ranked = np.median(np.sort(full_pass(model, ids(40)), 1), 0)
    for tied, rank in ((TIED_FIRST, 1), (TIED_AT_THE_CUT, 220)):
        model.head.weight[tied], model.head.bias[tied] = 0, float(ranked[-rank])
    return model


@pytest.fixture
def wide(exported):
    return exported("tied logits", with_ties, max_batch=ROWS)


@pytest.fixture(params=["tensorrt stand-in", "cuda stand-in"])
def model(request, wide, fake_gpu, prepare):
    with load(wide.path, prepare(wide.path, request.param), threads=1, prefix_cache_bytes=2**18) as loaded:
        yield loaded


def counts(cuda):
    return np.array([cuda.launches, cuda.synchronisations, cuda.allocations, cuda.returned])


def submitted(engine, prompts, params):
    requests = [engine.request(prompt, params) for prompt in prompts]
    for request in requests:
        engine.submit(request)
    return requests


@pytest.mark.parametrize(
    "options, most",
    [({}, 4096), ({"temperature": 1, "top_k": 256, "logprobs": 5}, 4096), ({"temperature": 1}, 4096 + 4 * VOCAB)],
    ids=["greedy", "top-k", "any id"],
)
def test_a_steady_step_is_one_launch_and_one_wait_even_as_requests_end_and_are_cached(model, fake_gpu, options, most):
    engine, cuda, sizes = model.engine, fake_gpu.cuda, []
    prompts = [ids(3 + row, row) for row in range(ROWS)]
    for row, prompt in enumerate(prompts):  # The first and the last outlast the others.
        submitted(engine, [prompt], SamplingParams(20 if row in (0, ROWS - 1) else 9 + row // 2, **options))
    for _ in range(8):
        engine.tick()
    while engine.busy:
        before = counts(cuda)
        engine.tick()
        *calls, returned = counts(cuda) - before
        assert calls == [model.backend == "tensorrt", 1, 0] and 0 < returned <= ROWS * most
        sizes.append(engine.stats().cache_bytes)
    assert len(sizes) == 12 and len(set(sizes)) > 3


def test_the_prefix_cache_saves_evicts_and_restores_without_allocating_or_waiting(model, fake_gpu):
    model.generate(ids(30), 1)
    before = counts(fake_gpu.cuda)
    requests = [model.engine.request(ids(30, seed), SamplingParams(1)) for seed in [*range(1, 25), 24, 1]]
    for request in requests:
        list(model.engine.follow([request]))
    assert [request.cached_tokens for request in requests[-2:]] == [30, 0]
    _, synchronisations, allocations, returned = counts(fake_gpu.cuda) - before
    assert (synchronisations, allocations) == (25, 0) and returned <= 25 * 4096


def test_sixteen_short_prompts_take_one_call(model, wide, fake_gpu):
    prompts = [ids(2 + 2 * row, row) for row in range(ROWS)]
    requests, before = submitted(model.engine, prompts, SamplingParams(2)), fake_gpu.cuda.synchronisations
    calls = len(fake_gpu.trt.calls)
    model.engine.tick()
    waits = fake_gpu.cuda.synchronisations - before
    assert [request.generated for request in requests] == [[full_pass(wide.model, x)[-1].argmax()] for x in prompts]
    assert len(fake_gpu.trt.calls) - calls == (model.backend == "tensorrt") and waits == 1


def test_prompts_that_join_between_decoding_rows_change_none_of_them(model, wide):
    pool = model.engine.pool
    seen = {pool.acquire(): [] for _ in range(7)}
    for step, sizes in enumerate([[2, 0, 3, 0, 1, 0, 2], [1, 5, 1, 20, 1, 4, 1], [1, 1, 0, 1, 3, 1, 2], [1] * 7]):
        fed = {slot: ids(size, step + slot.index) for slot, size in zip(seen, sizes, strict=True) if size}
        for slot, outputs in zip(
            fed, pool.step(list(fed), list(fed.values()), list(map(len, fed.values()))), strict=True
        ):
            seen[slot] += fed[slot]
            close(outputs["logits"], full_pass(wide.model, seen[slot])[-len(fed[slot]) :])


@pytest.mark.parametrize("options", [{}, {"top_k": 2}, {"top_k": 256}, {"top_k": 256, "top_p": 0.9}], ids=str)
def test_a_shortlist_gives_the_tokens_of_the_whole_logits(model, options, monkeypatch):
    def generated():
        model.engine.scheduler.cache.clear()
        settings = [SamplingParams(8, 3.0 * bool(options), seed=row, logprobs=4, **options) for row in range(ROWS)]
        requests = [model.engine.request(ids(4, row), x) for row, x in enumerate(settings)]
        updates = [update for _, update in model.engine.follow(requests)]
        return [(x.token, list(x.alternatives)) for x in updates], [x.logprob for x in updates]

    tokens, logprobs = generated()
    monkeypatch.setattr(SamplingParams, "top", None)
    whole = generated()
    assert whole[0] == tokens
    close(logprobs, whole[1], 1e-5)
    chosen = {token for token, _ in tokens}
    assert chosen & set(TIED_AT_THE_CUT) if options.get("top_k") == 256 else TIED_FIRST[0] in chosen
    assert options or not chosen & set(TIED_FIRST[1:])


def test_ties_go_to_the_lowest_id_and_a_shortlist_knows_when_it_may_lack_one():
    logits = np.float32([1, 3, 0, 3, 3, 3, 1])
    short = Shortlist(np.array([6, 5, 4, 3, 1]), logits[[6, 5, 4, 3, 1]], 4.5)
    for row in (logits, short):
        assert Sampler(SamplingParams())(row, 0) == 1
        sample = Sampler(SamplingParams(temperature=1, top_k=2, seed=0))
        assert {sample(row, place) for place in range(40)} == {1, 3}
    assert holds(short, 4, None) and not holds(short, 5, None) and not holds(short, 4, np.arange(7) == 3)
    assert not holds(Shortlist(short.ids, short.logits, np.nan), 1, None)


def test_whole_logits_come_when_a_shortlist_will_not_do(model, wide):
    pool, prompt = model.engine.pool, ids(5)
    expected = full_pass(wide.model, prompt)[-1]
    pool.run([feed := Feed(pool.acquire(), prompt, top=1, banned=expected > np.median(expected))])
    close(feed.rows[0], expected)
    model.generate(prompt, 1)  # The prefix cache now has a shortlist for this prompt.
    with load(wide.path, "cpu", threads=1) as host:
        sampled = [x.generate(prompt, 1, temperature=50, seed=seed).token_ids for seed in (1, 2) for x in (model, host)]
    assert sampled[::2] == sampled[1::2]


@pytest.mark.parametrize("chunk", [48, 7])
def test_log_probabilities_of_given_ids_are_gathered_on_the_device(model, wide, fake_gpu, chunk):
    pool, tokens, before = model.engine.pool, ids(31), fake_gpu.cuda.returned
    pool.max_chunk = chunk
    pool.run([feed := Feed(pool.acquire(), tokens[:-1], 20, top=0, targets=tokens[-20:])])
    expected = torch.tensor(full_pass(wide.model, tokens[:-1])).log_softmax(1)[range(30), tokens[1:]]
    close(feed.logprobs, expected[-20:])
    assert fake_gpu.cuda.returned - before <= 21 * 4096


@pytest.mark.parametrize("name", ["rotary-fp16", "alibi-bf16"])
def test_tensorrts_attention_is_fused_over_a_masked_slice_and_is_given_no_lengths(name):
    replay = replay_of(open_bundle(RELEASED / name))
    ((_, layer, inputs, _),) = [step for step in replay._steps if isinstance(step[1], trt.IAttentionInputLayer)]
    assert not set(inputs) & set(replay.aliases) and layer.attention.key_value_lengths is None
    assert layer.attention.mask is not None and not layer.attention.decomposable and "window" in replay.inputs


@pytest.mark.parametrize("name, count", [("rotary-fp16", 1), ("rotary-fp32", 1), ("encoder-decoder-int4", 2)])
def test_the_cuda_providers_attention_reads_the_cache_itself(name, count):
    bundle = open_bundle(RELEASED / name)
    lower_for_cuda(graph := bundle.read_graph("model"), 89, bundle.manifest.vocab_size)
    state = {name for spec in bundle.manifest.state for name in (spec.name, spec.output)}
    attentions = list(nodes_of(graph, "Attention"))
    assert len(attentions) == count and all({x.name for x in node.inputs[1:3]} <= state for node in attentions)
    assert all(node.inputs[3] is None and node.inputs[6] is not None for node in attentions)
