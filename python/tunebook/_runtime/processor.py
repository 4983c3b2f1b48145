"""Whether this machine has the instructions, or the device, that a library was compiled for."""

import re

from tunebook import _core
from tunebook._errors import TunebookError
from tunebook._runtime.signature import Signature

CPU = 1
# DLPack's numbers.
_DEVICES = {"llvm": CPU, "c": CPU, "cuda": 2, "nvptx": 2, "opencl": 4, "vulkan": 7, "metal": 8}

# A library of version 1 names only its processor, and LLVM is not here to say what that has.
_FEATURES_BY_PROCESSOR = {
    "avx512vnni": r"(cascade|cooper|ice|tiger|rocket)lake.*|.*rapids.*|znver[4-9]",
    "avx512f": r"skylake-avx512|skx|cannonlake|x86-64-v4|kn[lm]",
    "avxvnni": r"(alder|raptor|meteor|arrow|lunar|panther)lake.*|.*forest|.*rapids.*|znver[5-9]",
    "avx2": r"haswell|broadwell|core-avx2|.*lake.*|x86-64-v[34]|znver\d",
    "avx": r"(sandy|ivy)bridge|bdver\d",
    "sve": r"a64fx|neoverse-(n2|v\d)",
    "dotprod": r"cortex-(a55|a7[5-9].*|x\d+)|neoverse-.*",
}


def device_of(signature: Signature) -> int:
    """Return the device that runs the library, or raise if this processor cannot run its code."""
    features = _guess_features(signature) if signature.features is None else signature.features
    if missing := sorted(set(features) & set(_core.missing_features())):
        raise TunebookError(
            f"the library uses {', '.join(missing)}, which this machine lacks. Compile it here, "
            "or with a --target for this machine."
        )
    kind = signature.target["kind"]
    if kind not in _DEVICES:
        raise TunebookError(
            f"this machine has no {kind} device. Compile the model here, with no --target."
        )
    return _DEVICES[kind]


def _guess_features(signature: Signature) -> list[str]:
    processor, changes = signature.target.get("mcpu", ""), signature.target.get("mattr", [])
    usual = [name for name, form in _FEATURES_BY_PROCESSOR.items() if re.fullmatch(form, processor)]
    added = [change[1:] for change in changes if change.startswith("+")]
    return [name for name in usual + added if f"-{name}" not in changes]
