"""Selects the dtype of the matmuls in training."""

import os
import re
from pathlib import Path

import tensorflow as tf

from tf_ptb.errors import UsageError

_CPU_INFO = Path("/proc/cpuinfo")
_BFLOAT16_CPU_FLAG = re.compile(r"\b(avx512|amx)_bf16\b")
_ONEDNN_ISA_LIMIT_VARIABLES = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")
# The instruction set (ISA) limits under which bfloat16 can at least be emulated, and under which it is native.
_EMULATED_BFLOAT16_ISA = re.compile("AVX512|AVX10|ALL|DEFAULT")
_NATIVE_BFLOAT16_ISA = re.compile("BF16|FP16|AMX|AVX10|ALL|DEFAULT")


def resolve_precision(precision: str) -> tf.DType:
    """Returns the dtype for a value of `--precision`.

    `auto` selects bfloat16 only on a CPU with native instructions, because emulation is far slower than float32.
    """
    if precision == "bfloat16":
        _require_bfloat16_emulation()
    if precision != "auto":
        return tf.as_dtype(precision)
    return tf.bfloat16 if _has_native_bfloat16() and not tf.config.get_visible_devices("GPU") else tf.float32


def _require_bfloat16_emulation() -> None:
    """Raises UsageError if oneDNN's ISA limit excludes bfloat16, where TensorFlow would abort the process."""
    for name, isa_limit in _get_onednn_isa_limits().items():
        if not _EMULATED_BFLOAT16_ISA.search(isa_limit):
            raise UsageError(
                f"--precision=bfloat16 requires AVX-512 or later, but {name}={isa_limit}. Use --precision=float32."
            )


def _has_native_bfloat16() -> bool:
    """Returns whether the CPU has bfloat16 instructions and the environment lets oneDNN and XLA use them."""
    if not _CPU_INFO.exists() or not _BFLOAT16_CPU_FLAG.search(_CPU_INFO.read_text()):
        return False
    xla_isa_limits = re.findall(r"--xla_cpu_max_isa=(\w+)", os.environ.get("XLA_FLAGS", ""))
    isa_limits = [*_get_onednn_isa_limits().values(), *xla_isa_limits]
    uses_onednn = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "1").lower() not in ("0", "false")
    return uses_onednn and all(_NATIVE_BFLOAT16_ISA.search(isa_limit.upper()) for isa_limit in isa_limits)


def _get_onednn_isa_limits() -> dict[str, str]:
    """Returns oneDNN's ISA limits in upper case, keyed by the environment variable that sets each."""
    return {name: os.environ[name].upper() for name in _ONEDNN_ISA_LIMIT_VARIABLES if os.environ.get(name)}
