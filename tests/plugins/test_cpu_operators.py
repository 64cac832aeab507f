"""Our own CPU kernels in each instruction set. tests/runtime/lowering/test_packed.py has attention and convolution."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from mdha.errors import InputError
from mdha.plugins import native
from mdha.plugins.arena import Arena
from mdha.plugins.program import Kind, Program, Role, Rows
from mdha.runtime.backends.onnx import open_session
from mdha.runtime.diagnostics.doctor import diagnose
from tests.support.graphs import SETS, needs_kernels
from tests.support.models import close

pytestmark = needs_kernels


def matmul(codes, scales, bias, group, bits, instruction_set, register=native.register):
    """A function of x, and the bytes that the matrix takes."""
    (inputs, outputs), arena = codes.shape, Arena()
    program, rows = Program(arena), Rows("x", 1)
    x = program.input(Role.INPUT, "x", rows, [inputs])
    if bits == 32:
        matrix = arena.add_floats(inputs, outputs, lambda: codes * scales.repeat(group, 0)[:inputs])
    else:
        matrix = arena.add_integers(inputs, group, bits, lambda: codes, lambda: scales)
        x = program.add(Kind.QUANTIZE, rows, [matrix.quantized_width], matrix.numbers, x=x)
    size, weights = arena.size, {"a": program.weights(matrix.offset), "b": program.constant(bias)}
    program.output(program.add(Kind.MATMUL, rows, [outputs], matrix.numbers, x=x, **weights))
    given = [ir.val("arena", ir.DataType.UINT8), ir.val("x", ir.DataType.FLOAT)]
    node = ir.node(
        "Program", given, {"offset": program.finish(instruction_set, 3)}, domain=native.DOMAIN, num_outputs=2
    )
    graph = ir.Graph(given, node.outputs[1:], nodes=[node], opset_imports={"": 24, native.DOMAIN: 1})
    node.outputs[1].dtype = ir.DataType.FLOAT
    register(options := onnxruntime.SessionOptions())
    options.intra_op_num_threads = 1
    session, data = open_session(ir.Model(graph, ir_version=11), options, ["CPUExecutionProvider"]), arena.build()
    return lambda x: session.run(None, {"arena": data, "x": x})[0], size


def check_matmul(inputs, outputs, group, bits, *where):
    random, levels, groups = np.random.default_rng(0), 2 ** min(bits, 8), -(-inputs // group)
    codes = random.integers(-levels // 2, levels // 2, (inputs, outputs), np.int8)
    scales = np.abs(random.standard_normal((groups, outputs), np.float32)) / levels
    bias = random.standard_normal(outputs, np.float32)
    # Inputs that int8 holds exactly, so that only the sums' rounding is left.
    x = random.integers(-127, 128, (41, inputs)).astype(np.float32)
    x[:, ::group] = 127
    x *= np.abs(random.standard_normal((41, groups), np.float32)).repeat(group, 1)[:, :inputs] / 127
    x[5] = 0
    product, _ = matmul(codes, scales, bias, group, bits, *where)
    whole = product(x)
    close(whole, x.astype(float) @ (codes * scales.repeat(group, 0)[:inputs]) + bias, 2e-5)
    for rows in range(8):
        assert np.array_equal(product(x[:rows]), whole[:rows])
    x[1, 3], x[2, 0] = np.nan, np.inf
    assert not np.isfinite(product(x)[1:3]).any() and np.array_equal(product(x)[3:], whole[3:])
    return whole


def check_extremes(bits, *where):
    """The greatest codes times the greatest inputs, where 16-bit sums would saturate."""
    codes = np.tile(np.array([-(2 ** (bits - 1)), 2 ** (bits - 1) - 1], np.int8), (256, 8))
    x = np.float32([[127], [-127]]).repeat(256, 1)
    product, _ = matmul(codes, np.ones((2, 16), np.float32), np.zeros(16), 128, bits, *where)
    assert np.array_equal(product(x), x @ codes)


SIZES = [(32, 1, 32), (96, 70, 32), (256, 8300, 64), (256, 100, 128), (75, 130, 32), (120, 20, 24), (48, 64, 16)]


@pytest.mark.parametrize("bits", [4, 8, 32])
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_matmuls_are_right_and_have_the_same_bits_in_any_row_and_instruction_set(sizes, bits):
    first, *others = (check_matmul(*sizes, bits, name) for name in SETS)
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("name", SETS)
def test_integer_sums_are_exact(name, bits):
    check_extremes(bits, name)


@pytest.mark.parametrize("name", SETS)
def test_scales_take_half_the_room_only_where_that_loses_nothing(name):
    random = np.random.default_rng(0)
    codes, x = random.integers(-8, 8, (64, 64), np.int8), random.standard_normal((3, 64), np.float32)
    exact = random.standard_normal((2, 64)).astype(np.float16).astype(np.float32)
    inexact = exact.copy()
    inexact[0, 0] *= 1 + 2**-20
    (half, small), (full, large) = (matmul(codes, scales, np.zeros(64), 32, 4, name) for scales in (exact, inexact))
    assert large - small == exact.size * 2 and np.array_equal(half(x)[:, 1:], full(x)[:, 1:])


@pytest.mark.parametrize("name, plain", [("avx512-vnni", "avx512"), ("avx-vnni", "avx2")])
@pytest.mark.slow
def test_the_vnni_kernels_give_the_same_bits_with_their_one_instruction_emulated(name, plain, tmp_path):
    """It covers their tiles on a processor without VNNI. With it, the tests above run them as they are."""
    if plain not in SETS or not shutil.which("gcc"):
        pytest.skip(f"it takes gcc and {plain}")
    source, library = Path(native.__file__).parent / "cpu", tmp_path / "emulated.so"
    files = [source / "operator.c", source / "threads.c", Path(__file__).with_name("emulated_vnni.c")]
    flags = [
        "-O1",
        "-shared",
        "-fPIC",
        "-fvisibility=hidden",
        "-fno-strict-aliasing",
        "-ffp-contract=off",
        f"-I{source}",
    ]
    subprocess.run(["gcc", *flags, f"-DWIDE={int(plain == 'avx512')}", *files, "-lm", "-o", library], check=True)
    where = name, lambda options: options.register_custom_ops_library(str(library))
    for bits in (4, 8):
        check_extremes(bits, *where)
        for sizes in SIZES:
            assert np.array_equal(check_matmul(*sizes, bits, *where), check_matmul(*sizes, bits, plain))


@pytest.mark.parametrize("typed, chosen", [("", SETS[-1:]), ("avx2", ["avx2"]), (" AVX2", ["avx2"]), ("0", [None])])
def test_the_environment_chooses_the_kernels_and_doctor_names_them(typed, chosen, monkeypatch):
    monkeypatch.setenv("MDHA_NATIVE", typed)
    assert [native.chosen_set()] == chosen
    assert diagnose()["cpu_kernels"].endswith(native.SETS.get(chosen[0], "MDHA_NATIVE is 0"))


@pytest.mark.parametrize("typed, cause", [("sse", "choose 0, avx2"), ("avx512", "this processor has no AVX-512")])
def test_kernels_that_cannot_be_had_are_an_error(typed, cause, monkeypatch):
    monkeypatch.setenv("MDHA_NATIVE", typed)
    monkeypatch.setattr(native, "supported_sets", lambda: ["avx2"])
    with pytest.raises(InputError, match=cause):
        native.chosen_set()
    assert any(cause in line for line in diagnose()["advice"])
