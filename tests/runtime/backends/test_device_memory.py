"""A GPU's memory against numpy: on the stand-in, and under `make test-cuda` on a real one."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from mdha import BackendError
from mdha.runtime.backends.gpu import Gpu
from mdha.runtime.backends.memory import View, dense

REAL = [pytest.mark.gpu, pytest.mark.cuda]
SIZE = 4096


@pytest.fixture(params=["stand-in", pytest.param("real", marks=REAL)])
def gpu(request):
    if request.param == "stand-in":
        request.getfixturevalue("fake_gpu")
    with closing(Gpu(0)) as opened:
        yield opened


def whole(buffer):
    return dense(buffer, (1, 1, buffer.size))


def window(data, view):
    return np.ndarray(view.shape, np.uint8, data, view.offset, (*view.strides, 1))


def test_new_memory_is_aligned_and_zero_even_where_it_was_used(gpu):
    for _ in range(3):
        buffer = gpu.allocate(SIZE)
        assert buffer.address % gpu.alignment == 0 and not gpu.download(whole(buffer)).any()
        gpu.upload(whole(buffer), np.full(SIZE, 7, np.uint8))
        gpu.free(buffer)
    assert gpu.allocate(0).address


def test_strided_copies_and_zeroing_take_effect_in_order(gpu):
    random = np.random.default_rng(0)
    mirrors = {gpu.allocate(SIZE): np.zeros(SIZE, np.uint8) for _ in range(2)}

    def anywhere(buffer, shape):
        row = shape[2] + int(random.integers(9))
        return View(buffer, int(random.integers(999)), shape, (shape[1] * row + int(random.integers(9)), row))

    for turn in range(40):
        shape = tuple(random.integers(1, [7, 7, 40]).tolist())
        source, target = (anywhere(buffer, shape) for buffer in list(mirrors)[:: 1 if turn % 2 else -1])
        data, start = random.integers(1, 256, shape, np.uint8), target.offset + turn
        gpu.upload(source, data)
        gpu.copy(target, source)
        gpu.zero(target.buffer, start, 11)
        window(mirrors[source.buffer], source)[...] = window(mirrors[target.buffer], target)[...] = data
        mirrors[target.buffer][start : start + 11] = 0
        assert np.array_equal(gpu.download(target), window(mirrors[target.buffer], target))
    assert all(np.array_equal(gpu.download(whole(buffer)).ravel(), mirror) for buffer, mirror in mirrors.items())


def test_pinned_memory_goes_there_and_back_from_any_thread(gpu):
    there, back, device = gpu.allocate_pinned(SIZE), gpu.allocate_pinned(SIZE), gpu.allocate(SIZE)
    there.owner[:] = np.arange(SIZE) % 251

    def carry():
        gpu.transfer(device.address, there.address, SIZE)
        gpu.transfer(back.address, device.address, SIZE)
        gpu.synchronise()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(carry).result()
    assert np.array_equal(back.owner, np.arange(SIZE) % 251)


@pytest.mark.parametrize("gpu", [pytest.param("real", marks=REAL)], indirect=True)
def test_too_much_is_a_message_and_the_gpu_goes_on(gpu):
    with pytest.raises(BackendError, match="cannot take"):
        gpu.allocate(2**46)
    assert not gpu.download(whole(gpu.allocate(SIZE))).any()
