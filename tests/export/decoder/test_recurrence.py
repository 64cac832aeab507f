"""A model with recurrent state is an ordinary bundle."""

import sys
import types

import numpy as np
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F

from mdha import InputError, ParityError
from mdha.export import assert_parity, export
from mdha.export.capture import scans
from mdha.export.verification.gate import run_gate
from mdha.plugins import native
from mdha.runtime import load
from mdha.runtime.bundle.files import open_bundle
from mdha.runtime.bundle.manifest import StateSpec
from mdha.runtime.engine.settings import SamplingParams
from mdha.runtime.graph.composites import DOMAIN, expand, lift
from mdha.runtime.graph.editing import Builder, inputs_of, nodes_of
from mdha.runtime.parity.cases import load_cases
from mdha.runtime.state.buffers import WholeState
from mdha.runtime.state.prefix_cache import interval_of
from tests.export.decoder import hybrids
from tests.export.decoder.checks import IDS, follows_its_full_pass, generator, operators
from tests.export.decoder.decoders import BLOCK, VOCAB, Stack
from tests.export.decoder.hybrids import KEY, OTHERS, SCANS, Recurrent, hybrid
from tests.support.bundles import copied, edited
from tests.support.models import close, full_pass, ids, randomised

slow = pytest.mark.slow
OPTIONS = {"example_inputs": {"idx": IDS}, "task": "generate", "max_length": BLOCK, "max_batch": 4}


@pytest.fixture(scope="module")
def made(exported):
    return exported("hybrid", hybrid, **OPTIONS)


def test_each_scan_is_the_one_op_behind_a_grouped_conv_on_the_tuned_kernels(made):
    counts = operators(made.path)
    assert [counts[x] for x in ("Recurrence", "CausalConv", "SinkAttention", "Experts", "Scan")] == [4, 4, 1, 1, 0]
    assert [x.update for x in open_bundle(made.path).manifest.state if x.layer == 0] == ["replace", "recur"]
    assert {"recurrent state", "conv state", "K/V"} <= {x.metric for x in made.report.measurements}
    with load(made.path, "cpu", threads=1) as model:
        rewrites = model.engine.backend.rewrites
    assert [rewrites[x] for x in ("fused recurrences", "fused attentions", "sparse experts")] == [4, 1, 1]


@pytest.mark.parametrize(
    "backend", ["cpu", "cpu with stock kernels", "cuda stand-in", pytest.param("tensorrt stand-in", marks=slow)]
)
def test_it_follows_the_full_pass(made, prepare, backend):
    with load(made.path, prepare(made.path, backend), threads=1) as model:
        follows_its_full_pass(model, made.model, 0)


def test_its_bits_depend_on_no_chunking_neighbour_fork_thread_or_instruction_set(made, monkeypatch):
    tokens, found = ids(BLOCK - 1, vocab=VOCAB), []
    for kernels, threads in zip(native.supported_sets() * 2, (1, 3, 2, 1), strict=False):
        monkeypatch.setenv("MDHA_NATIVE", kernels)
        with load(made.path, "cpu", threads=threads) as model, model.sequence() as sequence:
            found.append(model.logits(tokens))
            for end in (1, 2, 9, 10, 30):
                assert np.array_equal(sequence.feed(tokens[sequence.length : end]), found[0][end - 1])
                with sequence.fork() as fork:
                    fork.feed([3])
            scores = model.score([tokens[:20] + ids(5, seed, VOCAB) for seed in range(3)] + [tokens])
            assert np.array_equal(scores[3], model.score([tokens])[0]) and np.array_equal(found[-1], found[0])


def test_a_large_state_has_the_same_bits_a_token_at_a_time(tmp_path, monkeypatch):
    """The kernels stream such a state past the caches."""
    module, tokens = randomised(Stack(Recurrent(hybrids.gated_delta, 8, (1, 4), 32, 128))), ids(9, vocab=VOCAB)
    export(module, tmp_path / "b", **OPTIONS)
    for kernels in native.supported_sets():
        monkeypatch.setenv("MDHA_NATIVE", kernels)
        with load(tmp_path / "b", "cpu", threads=2) as model, model.sequence() as sequence:
            close(whole := model.logits(tokens), full_pass(module, tokens))
            assert np.array_equal([sequence.feed([token]) for token in tokens], whole)


@pytest.mark.parametrize("kernels", ["", "0"])
def test_batching_beams_the_prefix_cache_and_speculation_give_the_lone_answer(made, kernels, monkeypatch):
    monkeypatch.setenv("MDHA_NATIVE", kernels)
    prompts = [ids(4, seed, VOCAB) * (1 + seed) for seed in range(4)]

    def greedy(tokens, count):
        return greedy([*tokens, int(full_pass(made.model, tokens)[-1].argmax())], count - 1) if count else tokens

    expected = [greedy(prompt, 12)[len(prompt) :] for prompt in prompts]
    # Every draft is right but for its last token.
    known = [prompt + answer for prompt, answer in zip(prompts, expected, strict=True)]

    def drafts(self, tokens, most):
        return [*next(x for x in known if x[:4] == tokens[:4])[len(tokens) :][:2], 0][: max(most, 0)]

    monkeypatch.setattr("mdha.runtime.engine.speculation.Drafter.draft", drafts)
    for options in ({}, {"speculate": True}, {"prefix_cache_bytes": 2**22}):
        with load(made.path, "cpu", threads=1, **options) as model:
            for _ in range(2):
                assert [x.token_ids for x in model.generate_batch(prompts, 12)] == expected
            assert model.generate(prompts[1] + expected[1][:3], 9).token_ids == expected[1][3:]
    with load(made.path, "cpu", threads=1) as model:
        beams = model.engine.requests(prompts[:1], SamplingParams(5, num_beams=3, n=3, logprobs=0))
        list(model.engine.follow(beams))
        for beam in beams:
            logprobs = torch.tensor(full_pass(made.model, prompts[0] + beam.generated)).log_softmax(1)
            close(np.array([x.logprob for x in beam.updates]), logprobs[range(3, 8), beam.generated])


def test_snapshots_lie_further_apart_where_the_state_is_large(made):
    manifest = open_bundle(made.path).manifest
    spec = StateSpec(name="", output="", dtype="float32", shape=[2048, 128], update="recur", role="recurrent", layer=0)
    assert [interval_of(manifest.model_copy(update={"state": [spec] * n})) for n in (1, 18, 100)] == [128, 640, 1024]


def rewired(index, change):
    """A fault in one operand of the second layer's recurrence."""

    def fault(model):
        lift(model)
        op, node = Builder(), list(nodes_of(model, "Recurrence", DOMAIN))[1]
        node.replace_input_with(index, change(op, inputs_of(node)[index], inputs_of(node)))
        op.insert_before(node, "fault")
        expand(model)

    return fault


FAULTS = {
    "a lost state": rewired(3, lambda op, x, _: op("Mul", x, np.float32(0))),
    "a wrong decay": rewired(5, lambda op, x, _: op("Mul", x, np.float32(1.02))),
    "padding that leaks in": rewired(4, lambda op, x, operands: op("Max", x, op("Shape", operands[2], start=1, end=2))),
}


@pytest.mark.parametrize("name", [*FAULTS, "a rollback that is off by one"])
def test_the_gate_locates_a_fault_in_the_state(made, name, tmp_path, monkeypatch):
    if name in FAULTS:
        bundle = edited(made.path, tmp_path / "b", FAULTS[name])
    else:  # As if it were a convolution's.
        bundle = open_bundle(made.path)
        monkeypatch.setattr(WholeState, "takes_back", True)
    report = run_gate(bundle, [x for x in load_cases(bundle) if x.name in ("chunks", "decode", "ragged batch")])
    assert not report.passed and (report.departure.layer, report.departure.stage) == (int(name in FAULTS), "recurrence")


@slow
@pytest.mark.parametrize("kernels", ["", "0"])
def test_after_4000_tokens_it_has_not_drifted_from_an_fp64_recurrence(exported, kernels, monkeypatch):
    def slowly_forgetting():
        module = hybrid(*SCANS)
        for layer in module.layers:
            layer[1].rates.data -= 4
        return module

    made = exported("long hybrid", slowly_forgetting, **OPTIONS | {"max_length": 4000})
    monkeypatch.setenv("MDHA_NATIVE", kernels)
    for layer, name in zip((exact := slowly_forgetting().double()).layers, SCANS, strict=True):
        layer[1].scan = lambda *operands, name=name: token_by_token(name, *operands)
    tokens = ids(4000, vocab=VOCAB)
    with load(made.path, "cpu", threads=1) as model, model.sequence() as sequence:
        for end in [*range(100, 3000, 100), *range(3000, 4001)]:
            logits = sequence.feed(tokens[sequence.length : end])
    close(logits, full_pass(exact, tokens)[-1], 2e-5)


def token_by_token(name, q, k, v, gates, rates):
    """From the papers' formulas, for one row."""
    (q, k), v, gates, rows = (x[0].repeat_interleave(2, 1) for x in (q, k)), v[0], gates[0], []
    state = torch.zeros(*((4 * v.shape[2], 2 * KEY) if name == "Mamba-1" else (4, KEY, v.shape[2])), dtype=v.dtype)
    for query, key, value, gate in zip(q, k, v, gates, strict=True):
        if name == "Mamba-1":
            step, x = F.softplus(gate)[:, None], value.flatten()
            state = (step * rates).exp() * state + step * x[:, None] * key[::2].flatten()
            rows.append((state @ query[::2].flatten() * F.silu(x)).view_as(value))
        elif name == "Mamba-2":
            step = F.softplus(gate)[:, None, None]
            state = (step * rates[0, :, None, None]).exp() * state + step * key[..., None] * value[:, None]
            rows.append((query[:, None] @ state)[:, 0] + rates[1, :, None] * value)
        else:
            query, key = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (query, key))
            by_head = name != "KDA"
            decay = (rates[0] * F.softplus(gate[:4]))[:, None] if by_head else rates * F.softplus(gate[4:].view(4, KEY))
            beta, state = (gate[4:] if by_head else gate[:4]).sigmoid()[:, None, None], state * decay.exp()[..., None]
            state = state + beta * key[..., None] * (value[:, None] - key[:, None] @ state)
            rows.append((query[:, None] @ state)[:, 0] / KEY**0.5)
    return torch.stack(rows)[None]


PRECISIONS = [
    ("int8", "cpu"),
    ("int4", "cpu"),
    ("bf16", "cpu"),
    *((x, "tensorrt") for x in ("fp16", "int8", "int4", "fp8")),
]


@pytest.mark.parametrize(
    ("precision", "target"), [PRECISIONS[0], *(pytest.param(*x, marks=slow) for x in PRECISIONS[1:])]
)
def test_in_every_precision_the_state_and_the_router_stay_in_fp32_and_the_experts_do_not(
    precision, target, prepare, tmp_path
):
    module, path = hybrid("gated delta rule", *OTHERS), tmp_path / "b"
    export(module, path, precision, target=target, **OPTIONS)
    lift(model := open_bundle(path).read_graph("model"))
    (experts,), (router,) = (
        nodes_of(model, "Experts", DOMAIN),
        (x for x in nodes_of(model, "MatMul") if x.outputs[0].shape[-1] == 4),
    )
    assert router.inputs[1].is_initializer() and router.inputs[1].dtype == ir.DataType.FLOAT
    assert experts.inputs[2].producer() or experts.inputs[2].dtype != ir.DataType.FLOAT
    assert [x.dtype for x in open_bundle(path).manifest.state if x.role == "recurrent"] == ["float32"]
    with load(path, "cpu", threads=1) as loaded:
        errors = np.linalg.norm(
            loaded.logits(tokens := ids(BLOCK, vocab=VOCAB)) - (wanted := full_pass(module, tokens)), axis=1
        )
    assert np.median(errors / np.linalg.norm(wanted, axis=1)) < {"int4": 0.25, "fp8": 0.1}.get(precision, 0.04)
    if target == "tensorrt":
        assert "tensorrt" in assert_parity(path, backend=prepare(path, "tensorrt stand-in"), threads=1).backends


@slow
def test_a_real_engine_builds_with_no_loop_and_passes_its_replay(made, prepare, tmp_path):
    path = copied(made.path, tmp_path / "b")
    assert not {"Loop", "Scan", "If"} & {x.op_type for x in open_bundle(path).read_graph("model").graph}
    assert "tensorrt" in assert_parity(path, backend=prepare(path, "tensorrt stand-in"), threads=1).backends


@pytest.fixture
def fla(monkeypatch):
    """Stands in for flash-linear-attention: kernels that cannot run here, and its plain functions."""

    def plain(scan):
        def run(q, k, v, g, beta, scale, initial_state, output_final_state):
            return scan(q * (scale * KEY**0.5 if scale else 1), k, v, g, beta, 16)

        return run

    def scaled(g, A_log, dt_bias):
        return A_log.exp()[:, None], g + dt_bias.view(4, KEY)

    files = {
        "gated_delta_rule.naive": {"naive_recurrent_gated_delta_rule": plain(hybrids.torch_chunk_gated_delta_rule)},
        "gated_delta_rule.gate": {"naive_gdn_gate": lambda g, A_log, bias: A_log.exp() * F.logsigmoid(-g - bias)},
        "kda.naive": {"naive_recurrent_kda": plain(hybrids.chunk_kimi_delta_attention)},
        "kda.gate": {"naive_kda_lowerbound_gate": lambda *given: given[3] * torch.mul(*scaled(*given[:3])).sigmoid()},
    }
    for name, functions in files.items():
        monkeypatch.setitem(sys.modules, f"fla.ops.{name}", types.SimpleNamespace(**functions))
    for kernel in (chunk_gated_delta_rule, chunk_kda):
        monkeypatch.setattr(kernel, "__module__", "fla.ops.chunk")


def chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=False, **kwargs):
    raise RuntimeError("0 active drivers")


def chunk_kda(q, k, v, g, beta, scale, lower_bound, use_beta_sigmoid_in_kernel, allow_neg_eigval, **kwargs):
    raise RuntimeError("0 active drivers")


def by_the_kernel(**options):
    def scan(q, k, v, gates, rates):
        gate = {"use_gate_in_kernel": True, "A_log": (-rates[0]).log(), "dt_bias": torch.zeros(4)} | options
        return chunk_gated_delta_rule(q, k, v, gates[..., :4], gates[..., 4:].sigmoid(), True, **gate)[0]

    return Stack(Recurrent(scan, 8, (1, 4)))


def test_a_gpu_kernel_is_held_to_its_packages_plain_function_and_the_report_says_so(fla, tmp_path):
    report = generator(module := by_the_kernel(), tmp_path / "b")
    assert "flash-linear-attention's kernels, which need a GPU" in report.verdict()
    with pytest.raises(RuntimeError, match="drivers"):
        module(IDS)
    module.layers[0].scan = hybrids.gated_delta
    with load(tmp_path / "b", "cpu", threads=1) as model:
        follows_its_full_pass(model, module, 0)


@pytest.mark.parametrize("options", [{"cu_seqlens": torch.tensor([0, 9])}, {"lower_bound": -5}], ids=min)
def test_an_argument_that_has_no_rule_or_that_the_kernel_drops_is_refused(fla, options, tmp_path):
    with pytest.raises(InputError, match=f"with {min(options)}"):
        generator(by_the_kernel(**options), tmp_path / "b")


def test_the_trace_reads_a_kernels_gates_as_the_package_does(fla):
    def scan(q, k, v, gates, rates):
        gate = {"use_gate_in_kernel": True, "A_log": rates[:, 0], "dt_bias": rates.flatten()}
        decay, beta = gates[..., 4:].unflatten(2, (4, KEY)), gates[..., :4]
        return chunk_kda(q, F.normalize(k, dim=-1), v, decay, beta, 0.7, -2.0, True, True, **gate)[0]

    module, found = randomised(Stack(Recurrent(scan, 4 + 4 * KEY, (4, KEY)))), []
    for swap in (scans.as_recurrences, scans.on_the_cpu):
        with torch.no_grad(), swap(module):
            found.append(module(IDS))
    close(*found)


def test_the_gate_sees_a_fault_in_how_the_trace_reads_them(fla, tmp_path, monkeypatch):
    monkeypatch.setattr(scans, "F", types.SimpleNamespace(softplus=F.relu))
    with pytest.raises(ParityError, match="logits"):
        generator(by_the_kernel(), tmp_path / "b")
