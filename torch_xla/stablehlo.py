"""Exports a model as StableHLO for fixed shapes, in a folder laid out as upstream's is."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import TreeSpec, tree_leaves

from torch_xla._compatibility import absent
from torch_xla._extension import _C
from torch_xla._training import exporting

_Path = str | os.PathLike[str]
_NAME = "forward"
# NumPy has no bfloat16. The signature says what an array's bits stand for.
_STORED_AS = {torch.bfloat16: torch.int16}

__getattr__ = absent.refusing(
    __name__,
    {
        """InputLocation StableHLOFunc StableHLOFunctionMeta StableHLOJSONSerializer
        StableHLOModelBundle VariableSignature VariableType XLAExportInterpreter stablehlo_obj_hook
        """: "Read functions/forward.meta, which is JSON, in the saved folder."
    },
)


@dataclasses.dataclass
class StableHLOExportOptions:
    include_human_readable_text: bool = True
    override_tracing_arguments: tuple[Any, ...] | None = None
    override_tracing_kwargs: dict[str, Any] | None = None
    save_weights: bool = True
    inline_all_constant: bool = True
    export_node_metadata: bool = False
    custom_ops_allowed_in_graph: set[str] = dataclasses.field(default_factory=set)


def _signature(tensor: Tensor) -> dict[str, Any]:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return {"shape": list(tensor.shape), "dtype": dtype, "dynamic_dims": []}


def _file_of(location: dict[str, Any]) -> str:
    is_weight = location["type_"] == "parameter"
    return f"data/{location['name']}" if is_weight else f"constants/{location['position']}"


@dataclasses.dataclass
class StableHLOGraphModule:
    """Call it with the model's arguments. It runs on the device, and returns CPU tensors."""

    text: str
    meta: dict[str, Any]
    # By the names of their files.
    arrays: dict[str, Tensor]
    # A loaded one returns a lone tensor, or a flat tuple.
    results: TreeSpec | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = [each.cpu() for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        places = list(zip(self.meta["input_locations"], self.meta["input_signature"], strict=True))
        wanted = [signature for where, signature in places if where["type_"] == "input_arg"]
        if (found := list(map(_signature, given))) != wanted:
            raise ValueError(f"the model was exported for {wanted}, but got {found}")
        inputs = [
            given[where["position"]]
            if where["type_"] == "input_arg"
            else self.arrays[_file_of(where)]
            for where, _ in places
        ]
        outputs = [
            torch.empty(each["shape"], dtype=getattr(torch, each["dtype"]))
            for each in self.meta["output_signature"]
        ]
        _C.run_stablehlo(self.text, [each.detach() for each in inputs], outputs)
        if self.results:
            return self.results.unflatten(outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def evaluate(self, method_name: str, args: tuple[Any, ...]) -> Any:
        self.get_stablehlo_text(method_name)
        return self(*args)

    def get_stablehlo_text(self, method_name: str | None = None) -> str:
        if method_name not in (None, _NAME):
            raise ValueError(f"the only function is {_NAME!r}, but {method_name!r} was asked for")
        return self.text

    def get_stablehlo_bytecode(self, method_name: str | None = None) -> bytes:
        """The text, which MLIR's readers take wherever they take bytecode."""
        return self.get_stablehlo_text(method_name).encode()

    def save(self, directory_path: _Path, options: StableHLOExportOptions | None = None) -> None:
        folder = Path(directory_path).expanduser()
        for part in ("functions", "data", "constants"):
            (folder / part).mkdir(parents=True, exist_ok=True)
        for suffix, text in (
            ("mlir", self.text),
            ("bytecode", self.text),
            ("meta", json.dumps(self.meta)),
        ):
            (folder / "functions" / f"{_NAME}.{suffix}").write_text(text)
        for name, array in self.arrays.items():
            if options is None or options.save_weights or not name.startswith("data/"):
                with (folder / name).open("wb") as file:
                    numpy.save(file, array.view(_STORED_AS.get(array.dtype, array.dtype)).numpy())

    @classmethod
    def load(cls, directory_path: _Path) -> "StableHLOGraphModule":
        folder = Path(directory_path).expanduser()
        meta = json.loads((folder / "functions" / f"{_NAME}.meta").read_bytes())
        arrays = {
            _file_of(where): torch.from_numpy(numpy.load(folder / _file_of(where))).view(
                getattr(torch, signature["dtype"])
            )
            for where, signature in zip(
                meta["input_locations"], meta["input_signature"], strict=True
            )
            if where["type_"] != "input_arg"
        }
        return cls((folder / "functions" / f"{_NAME}.mlir").read_text(), meta, arrays)


def exported_program_to_stablehlo(
    exported_model: ExportedProgram, options: StableHLOExportOptions | None = None
) -> StableHLOGraphModule:
    options = options or StableHLOExportOptions()
    example = exported_model.example_inputs
    if options.override_tracing_arguments is not None:
        example = options.override_tracing_arguments, options.override_tracing_kwargs or {}
    given = iter(tree_leaves(example))
    stored = exported_model.state_dict | exported_model.constants
    signature = exported_model.graph_signature
    values: list[Any] = []
    locations: list[dict[str, Any]] = []
    for spec in signature.input_specs:
        is_given = spec.kind == InputKind.USER_INPUT
        values.append(next(given) if is_given else stored[spec.target or ""])
        if isinstance(values[-1], Tensor):
            position = sum(each["type_"] == "input_arg" for each in locations) if is_given else -1
            kind = "input_arg" if is_given else "parameter"
            locations.append({"type_": kind, "position": position, "name": spec.target or ""})

    def run(*tensors: Tensor) -> list[Tensor]:
        remaining = iter(tensors)
        arguments = [next(remaining) if isinstance(each, Tensor) else each for each in values]
        with exporting.OnTheDevice():
            results = exported_model.graph_module(*arguments)
        pairs = zip(results, signature.output_specs, strict=True)
        return [
            torch.as_tensor(each) for each, spec in pairs if spec.kind == OutputKind.USER_OUTPUT
        ]

    inputs = [each.detach().cpu() for each in values if isinstance(each, Tensor)]
    text, constants, outputs = exporting.export(run, inputs)
    locations += [{"type_": "constant", "position": i, "name": ""} for i in range(len(constants))]
    meta = {
        "name": _NAME,
        "stablehlo_version": "1.5.0",
        "input_signature": list(map(_signature, inputs + constants)),
        "output_signature": list(map(_signature, outputs)),
        "input_locations": locations,
        "unused_inputs": [],
    }
    pairs = zip(locations, inputs + constants, strict=True)
    arrays = {_file_of(where): each for where, each in pairs if where["type_"] != "input_arg"}
    return StableHLOGraphModule(text, meta, arrays, exported_model.call_spec.out_spec)


def save_as_stablehlo(
    exported_model: ExportedProgram,
    stablehlo_dir: _Path,
    options: StableHLOExportOptions | None = None,
) -> None:
    exported_program_to_stablehlo(exported_model, options).save(stablehlo_dir, options)


def save_torch_model_as_stablehlo(
    torchmodel: torch.nn.Module,
    args: tuple[Any, ...],
    path: _Path,
    options: StableHLOExportOptions | None = None,
) -> None:
    save_as_stablehlo(torch.export.export(torchmodel, args), path, options)
