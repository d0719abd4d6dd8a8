"""Upstream's names that Lockstep does not offer. Each imports, and a call says what to use."""

import importlib.abc
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn

_USE_OPS = "Write it in PyTorch's ops, which join the step's program."
_ATTEND = "Use scaled_dot_product_attention, or flex_attention."
_EXPLAIN = "Use torch_xla.explain, and torch_xla.debug.metrics."
_PLUMB = "Use Python's standard library."
_EXPORT = "Export with torch_xla.stablehlo, for fixed shapes."

# Whole modules below torch_xla, and all below them.
MODULES = {
    **dict.fromkeys(
        """core.xla_builder core.xla_op_registry experimental.assume_pure experimental.pytreeify
        experimental.quantized experimental.stablehlo_custom_call experimental.xla_quantized_matmul
        """.split(),  # noqa: SIM905
        _USE_OPS,
    ),
    **dict.fromkeys(("experimental.pallas_kernels", "experimental.splash_attention"), _ATTEND),
    **dict.fromkeys(
        """debug.frame_parser_util debug.graph_saver debug.metrics_compare_utils debug.metrics_saver
        debug.model_comparator""".split(),  # noqa: SIM905
        _EXPLAIN,
    ),
    **dict.fromkeys(
        """experimental.deprecation utils.checkpoint_tagger utils.closures utils.keyd_queue
        """.split(),  # noqa: SIM905
        _PLUMB,
    ),
    **dict.fromkeys(
        """experimental.mark_pattern_utils experimental.unbounded_dynamism_export
        experimental.xla_dynamic_reshape_ops experimental.xla_marker experimental.xla_mlir_debuginfo
        tf_saved_model_integration utils.stablehlo_test_utils""".split(),  # noqa: SIM905
        _EXPORT,
    ),
    **dict.fromkeys(
        ("experimental.dynamo_set_buffer_donor", "utils.buffer_donor_context"),
        "Leave it out: memory that nothing else refers to is always reused.",
    ),
    "distributed.data_parallel": "Use torch_xla.launch with DistributedDataParallel.",
    "distributed.fsdp.xla_flatten_params_wrapper": "Pass flatten_parameters=True to FSDP.",
    "experimental.dynamo_mark_sharding": "Use torch_xla.distributed.spmd.mark_sharding.",
    "experimental.gradient_accumulation": "Write the loop in Python, or with scan.",
    "experimental.callback": "Use xm.add_step_closure.",
    "experimental.plugins": "Set PJRT_DEVICE and PJRT_LIBRARY_PATH.",
    "utils.dlpack": "Copy through the CPU, with .cpu() and .to('xla').",
}


def _refusal(module: str, name: str, advice: str) -> type:
    """It can also be a base or a type."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(f"Lockstep has no {module}.{name}. {advice}")

    return type(name, (), {"__new__": refuse})


def refusing(module: str, advice: dict[str, str]) -> Callable[[str], type]:
    """A module's `__getattr__`. Each key lists names, or is "*" for any."""
    made: dict[str, type] = {}

    def get(name: str) -> type:
        for names, text in advice.items():
            if name in names.split() or (names == "*" and not name.startswith("_")):
                return made.setdefault(name, _refusal(module, name, text))
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return get


def _advice_for(module: str) -> str | None:
    matches = (
        text for name, text in MODULES.items() if f"{module}.".startswith(f"torch_xla.{name}.")
    )
    return next(matches, None)


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(fullname, self, is_package=True) if _advice_for(fullname) else None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        vars(module)["__getattr__"] = refusing(name, {"*": _advice_for(name) or ""})


def register() -> None:
    sys.meta_path.append(_Importer())
