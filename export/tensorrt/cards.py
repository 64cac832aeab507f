"""From what `--arch` is given, an architecture or the name of a card, to the architecture."""

import re

from mdha.errors import InputError

_ARCH = re.compile(r"(?:sm|compute)?[ _-]?(\d{1,2})\.?(\d)[af]?")
_GEFORCE = "(rtx )?{}0[5-9]0(ti|s|super|d)?"
_CARDS = {
    "sm60": "p100",
    "sm61": r"p40?|gtx 10[5-8]0(ti)?",
    "sm70": "v100s?|titan v",
    "sm75": r"t4g?|t(400|600|1000)|gtx 16[3-6]0(ti)?|(rtx )?20[6-8]0(ti|s|super)?|titan rtx|quadro rtx [3-8]000",
    "sm80": "a[18]00x?|a30",
    "sm86": rf"a(2|10[gm]?|16|40|[45]00|[1-6][05]00)|rtx 2050|{_GEFORCE.format(3)}",
    "sm87": "orin",
    "sm89": rf"l(20?|4|40[sg]?)|\d{{3,4}} (sff )?ada|{_GEFORCE.format(4)}",
    "sm90": "h(20|[128]00)|gh200",
    "sm100": "b100|g?b200",
    "sm103": "g?b300",
    "sm110": "thor",
    "sm120": rf"rtx pro \d{{3,4}}d?|{_GEFORCE.format(5)}",
    "sm121": "gb10|dgx spark",
}


def architecture(text: str) -> str:
    """Gives sm89 for sm_89, 8.9, L4 or NVIDIA GeForce RTX 4090."""
    given = text.strip().lower()
    if match := _ARCH.fullmatch(given):
        return f"sm{match[1]}{match[2]}"
    words = " ".join(re.findall(r"[a-z0-9]+", re.sub("rtx|gtx|pro|ada|nvidia|tesla", r" \g<0> ", given)))
    found = [arch for arch, names in _CARDS.items() if re.search(rf"\b({names})\b", words)]
    if len(found) > 1:
        raise InputError(f"{text!r:.80} names several cards; give --arch once for each")
    if not found:
        raise InputError(
            f"--arch takes an architecture such as sm89, or a card's full name such as L4, A100 or 'RTX 4090', not "
            f"{text!r:.80}; `nvidia-smi --query-gpu=compute_cap --format=csv` prints a card's architecture"
        )
    return found[0]


def beyond_rtx(arch: str, known: list[str]) -> InputError:
    """What to do about an architecture that TensorRT-RTX has no target for."""
    cards = {"sm90": " (H100, H200)", "sm100": " (B200)", "sm103": " (B300)", "sm70": " (V100)"}.get(arch, "")
    refusal = f"TensorRT-RTX cannot build for {arch}{cards}, only for {', '.join(known)}"
    if arch not in _CARDS:
        return InputError(refusal)
    if int(arch[2:]) < 75:
        return InputError(f"{refusal}; TensorRT and CUDA 13 have dropped that GPU, so use the cpu back end")
    return InputError(
        f"{refusal}; on a machine with that GPU, install mdha's 'tensorrt' extra and run `mdha build` without --arch"
    )
