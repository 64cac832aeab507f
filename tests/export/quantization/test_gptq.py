import pytest
import torch

from mdha.export.quantization.gptq import Format, round_matrix
from mdha.export.quantization.moments import Moments

FORMATS = [Format("int8"), Format("int8", 32), Format("fp8"), Format("int4", 32), Format("int4", 64)]
OUTPUTS, INPUTS = 24, 128


@pytest.fixture
def layer():
    """Weights, and the mean of x x^T for inputs that are correlated and of unequal size."""
    torch.manual_seed(0)
    x = (torch.randn(2000, 16) @ torch.randn(16, INPUTS) + torch.randn(2000, INPUTS)) * (0.5 + torch.rand(INPUTS))
    return torch.randn(OUTPUTS, INPUTS), x.T @ x / len(x)


def loss(weight, restored, hessian):
    return float((((weight - restored) @ hessian) * (weight - restored)).sum())


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_it_chooses_the_codes_that_the_papers_update_does(layer, format):
    """The oracle rounds one input at a time with the inverse Hessian, given the scales that were chosen."""
    weight, hessian = layer
    rounded = round_matrix(weight, format, [hessian])
    scales = rounded.scales.repeat_interleave(format.group or INPUTS, 1)
    strength, group = hessian.diag().tolist(), format.group or 1
    groups = hessian.diag().view(-1, group).mean(1).tolist()
    left, inverse, codes = weight.double(), hessian.double().inverse(), torch.zeros_like(weight)
    for at in sorted(range(INPUTS), key=lambda at: (-groups[at // group], -strength[at])):
        codes[:, at] = format.codes(left[:, at].float(), scales[:, at])
        left -= torch.outer(left[:, at] - codes[:, at] * scales[:, at], inverse[at] / inverse[at, at])
        inverse -= torch.outer(inverse[at], inverse[at]) / inverse[at, at]
    same = (codes == rounded.codes.float()).all(1)
    assert same.sum() >= OUTPUTS - 1  # A near tie may fall the other way, and changes the rest of its row.


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_it_moves_the_product_far_less_than_rounding_to_the_nearest(layer, format):
    weight, hessian = layer
    nearest, compensated = (loss(weight, round_matrix(weight, format, x).restored(), hessian) for x in ([], [hessian]))
    assert compensated < 0.5 * nearest


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize("hessian", [torch.eye(INPUTS), torch.zeros(INPUTS, INPUTS)], ids=["independent", "singular"])
def test_inputs_that_predict_nothing_leave_the_nearest_codes(layer, format, hessian):
    assert torch.equal(*(round_matrix(layer[0], format, x).restored() for x in ([], [hessian])))


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize("compensated", [False, True])
def test_scales_are_positive_and_exact_in_fp16_for_rows_of_any_size(layer, format, compensated):
    sizes = torch.tensor([0, 1e-12, 1e-3, 1, 1e3, 1e4]).repeat(OUTPUTS // 6)[:, None]
    rounded = round_matrix(weight := layer[0] * sizes, format, [layer[1]] * compensated)
    assert (rounded.scales > 0).all() and torch.equal(rounded.scales.half().float(), rounded.scales)
    errors = (rounded.restored() - weight).norm(dim=1)
    assert (errors <= {"int8": 0.02, "fp8": 0.06, "int4": 0.25}[format.kind] * weight.norm(dim=1) + 1e-9).all()


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_inputs_too_wide_for_one_hessian_are_compensated_in_blocks(format, monkeypatch):
    """The oracle is the whole Hessian with zeros outside the blocks."""
    monkeypatch.setattr("mdha.export.quantization.moments.BLOCK_CHANNELS", 128)
    monkeypatch.setattr("mdha.export.quantization.gptq._AT_ONCE", 320 * 10)
    torch.manual_seed(0)
    x, weight, moments = torch.randn(2000, 8) @ torch.randn(8, 320) + 1, torch.randn(OUTPUTS, 320), Moments(320, True)
    for rows in x.split(700):
        moments.add(rows)
    blocks, whole = moments.hessians(), x.T @ x / len(x)
    assert [len(block) for block in blocks] == [128, 128, 64]
    torch.testing.assert_close(blocks[1].triu(1), whole[128:256, 128:256].triu(1), atol=1e-4, rtol=1e-4)
    nearest, blocked, joined = (round_matrix(weight, format, x) for x in ([], blocks, [torch.block_diag(*blocks)]))
    assert (blocked.restored() == joined.restored()).all(1).sum() >= OUTPUTS - 2
    assert loss(weight, blocked.restored(), whole) < 0.5 * loss(weight, nearest.restored(), whole)
