import pytest

from mdha import InputError
from mdha.export import build
from mdha.export.tensorrt.cards import architecture

SPELLINGS = {
    "sm75": "T4|Tesla T4|nvidia-tesla-t4|GeForce RTX 2080 Ti|Quadro RTX 6000|GTX 1660 SUPER|7.5",
    "sm80": "A100|a100_80gb|NVIDIA A100-SXM4-40GB|NVIDIA A100 80GB PCIe|A30|compute_80",
    "sm86": "A10|A10G|NVIDIA A40|RTX 3090|rtx3060ti|RTX A6000|NVIDIA RTX A4000 Laptop GPU|RTX 2050",
    "sm89": "L4| l4 |nvidia-l4|L40S|RTX 4090|rtx4090|RTX-4090|4090|NVIDIA GeForce RTX 4090|GeForce RTX™ 4070 Ti SUPER|"
    "RTX 4090 D|NVIDIA RTX 6000 Ada Generation|RTX 4000 SFF Ada|RTX6000Ada|SM_89|89",
    "sm90": "H100|NVIDIA H100 80GB HBM3|H200 NVL|GH200|sm_90a",
    "sm100": "B200|NVIDIA GB200",
    "sm120": "RTX 5090|NVIDIA RTX PRO 6000 Blackwell Server Edition|12.0",
    "sm121": "GB10|DGX Spark",
}


@pytest.mark.parametrize("arch", SPELLINGS)
def test_a_card_is_known_however_it_is_spelled(arch):
    names = SPELLINGS[arch].split("|")
    assert {name: architecture(name) for name in names} == dict.fromkeys(names, arch)


@pytest.mark.parametrize("text", ["RTX 6000", "RTX 4000", "Arc A770", "MI300X", "L44", "RTX", "", "L4 A100"])
def test_a_name_that_could_be_several_cards_or_none_is_refused(text):
    with pytest.raises(InputError, match="--arch"):
        architecture(text)


@pytest.mark.parametrize(
    "card, advice",
    [
        ("H100", r"sm90 \(H100.*'tensorrt' extra and run `mdha build` without --arch"),
        ("sm90", "without --arch"),
        ("B200", "sm100.*without --arch"),
        ("V100", "cpu back end"),
    ],
)
def test_a_card_beyond_tensorrt_rtx_is_told_what_to_do(tiny, card, advice):
    with pytest.raises(InputError, match=advice):
        build(tiny.path, archs=["L4", card])
