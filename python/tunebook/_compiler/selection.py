"""Makes a library for ``x86-64`` pick its code as it is loaded, with no help from its loader.

Each level of processor has its own kernels and its own program, and all share the weights. TVM
reads the program from one symbol, so a constructor copies the right program there.
"""

from collections.abc import Mapping

import tvm
from tvm import relax

from tunebook._compiler.build import Built
from tunebook._runtime.signature import FUNCTION, LEVEL_VARIABLE
from tunebook._schedules.backends import backend_of
from tunebook._tvm.lock import tvm_lock
from tunebook._tvm.portable import LEVELS

_REFUSE = "tunebook_refuse"
_REFUSAL = (
    "this library needs an x86-64 processor with AVX2 and FMA, such as Intel's since Haswell and "
    "AMD's since Zen, and this one lacks them. Compile the model here, with no --target."
)
#: For each feature: which word of the source's ``words`` reports it, and in which bit.
_BITS = {
    "fma": (0, 12),
    "movbe": (0, 22),
    "avx": (0, 28),
    "f16c": (0, 29),
    "lzcnt": (1, 5),
    "bmi": (2, 3),
    "avx2": (2, 5),
    "bmi2": (2, 8),
    "avx512f": (2, 16),
    "avx512dq": (2, 17),
    "avx512cd": (2, 28),
    "avx512bw": (2, 30),
    "avx512vl": (2, 31),
    "avx512vnni": (3, 11),
    "avxvnni": (4, 4),
}
# The system must also save the vector registers, as these bits of XCR0 say.
_SAVED_STATE = {"avx": 0x06, "avx512f": 0xE0}
_WORDS = 6

# The compiler may be one for C++, which would mangle a symbol that has no label.
_SOURCE = """\
#include <cpuid.h>
#include <stdlib.h>
#include <string.h>

{declarations}
static const struct {{
  const char *name, *program;
  size_t bytes;
  unsigned needs[{words}];
}} levels[] = {{
{rows}
}};
char program[{most_bytes}] __asm__("{symbol}") __attribute__((aligned(64)));

__attribute__((constructor)) static void pick(void) {{
  unsigned words[{words}] = {{0}}, a = 0, b, c, d, level, word, best = -1u;
  const char *asked = getenv("{variable}");
  __get_cpuid(1, &a, &b, &words[0], &d);
  __get_cpuid(0x80000001, &a, &b, &words[1], &d);
  if (__get_cpuid_count(7, 0, &a, &words[2], &words[3], &d) && a >= 1)
    __get_cpuid_count(7, 1, &words[4], &b, &c, &d);
  if (words[0] >> 27 & 1) __asm__("xgetbv" : "=a"(words[5]), "=d"(d) : "c"(0));
  for (level = 0; level < sizeof levels / sizeof *levels; level++) {{
    unsigned lacking = 0;
    for (word = 0; word < {words}; word++) lacking |= levels[level].needs[word] & ~words[word];
    if (!lacking && (best == -1u || (asked && *asked && !strcmp(asked, levels[level].name))))
      best = level;
  }}
  memcpy(program, levels[best].program, levels[best].bytes);
}}

void set_error(const char *, const char *) __asm__("TVMFFIErrorSetRaisedFromCStr");
int refuse(void) __asm__("__tvm_ffi_{refuse}");
int refuse(void) {{
  set_error("RuntimeError", "{refusal}");
  return -1;
}}
"""


def source(symbol: str, programs: Mapping[str, tuple[str, int]]) -> str:
    """Return the C source that defines ``symbol``.

    ``programs`` has a symbol and a length for the name of each level that has its own code. The
    one for "" serves a processor that is too old.
    """
    rows = []
    for level in LEVELS:
        needs = [0] * _WORDS
        for feature in level.features:
            needs[_BITS[feature][0]] |= 1 << _BITS[feature][1]
            needs[-1] |= _SAVED_STATE.get(feature, 0)
        served = level.base if level.base and level.name not in programs else level
        rows.append((level.name, programs[served.name], needs))
    rows.append(("", programs[""], [0]))
    return _SOURCE.format(
        declarations="\n".join(
            f'extern const char {name}[] __asm__("{name}");' for name, _ in programs.values()
        ),
        rows="\n".join(
            f'  {{"{name}", {own}, {length}, {{{", ".join(f"{n}u" for n in needs)}}}}},'
            for name, (own, length), needs in rows
        ),
        words=_WORDS,
        most_bytes=max(length for _, length in programs.values()),
        symbol=symbol,
        variable=LEVEL_VARIABLE,
        refuse=_REFUSE,
        refusal=_REFUSAL,
    )


def refusing(built: Built) -> tvm.IRModule:
    """Return a lowered module with the signature of ``built``, whose ``main`` only raises."""
    builder = relax.BlockBuilder()
    params = [relax.Var(str(p.name), relax.AnyType()) for p in built.lowered["main"].params]
    with tvm_lock, built.target:
        with builder.function("main", params, pure=False):
            refusal = tvm.ir.Call(relax.ExternFunc(_REFUSE), [], ty_args=[relax.AnyType()])
            builder.emit_func_output(builder.emit(refusal))
        lowered = backend_of(built.target).lowering()(builder.get())
    lowered[FUNCTION] = built.lowered[FUNCTION]
    return lowered
