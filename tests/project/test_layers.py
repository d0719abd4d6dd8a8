"""Both languages keep their layers, their platforms and their settings where they belong."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# The folders that each may include, besides its own.
CPP = {"encoding": set(), "pjrt": set(), "graph": {"encoding"}, "transport": {"encoding"}}
CPP["heap"] = set()
CPP["stablehlo"] = {"graph"}
CPP["runtime"] = {"heap", "pjrt", "graph", "stablehlo"}
CPP["tensor"] = {"runtime", "graph", "stablehlo"}
CPP["ops"] = {"tensor", "runtime", "graph"}
CPP["collectives"] = {"tensor", "runtime", "graph", "pjrt", "transport"}
CPP["python"] = set(CPP)
CPP["cuda"] = {"ops", "runtime", "graph"}
CPP["tpu"] = {"runtime", "graph"}
CPP["preflight"] = {"pjrt"}
CPP["cpu/kernels"] = {"heap", "graph", "encoding"}
CPP["cpu/xla"] = {"cpu/kernels", "runtime", "graph", "pjrt"}
CPP["cpu/evaluator"] = {"cpu/kernels", "runtime", "heap", "graph"}
CPP["cpu"] = {"cpu/evaluator", "cpu/xla", "cpu/kernels", "runtime", "heap", "graph", "stablehlo"}
CPP["cpu/ops"] = {"cpu", "cpu/evaluator", "cpu/kernels", "ops", "collectives", "tensor", "encoding"}
CPP["cpu/ops"] |= {"runtime", "graph"}
WITH_TORCH = {"tensor", "ops", "collectives", "cpu/ops", "python", "transport"}

# Each may import those before it. The public modules come last, and none of these imports one.
PYTHON = [
    "_extension", "_settings", "_plugins", "_execution", "_job", "_device", "_training",
    "_diagnosis", "_rules", "_torch_patches", "_compatibility", "_preflight",
]  # fmt: skip


def texts(top, *suffixes):
    paths = (path for path in (ROOT / top).rglob("*") if path.suffix in suffixes)
    return {path.relative_to(ROOT / top).as_posix(): path.read_text() for path in paths}


CPP_FILES, PYTHON_FILES = texts("csrc", ".h", ".cpp"), texts("torch_xla", ".py")


def cpp_layer(name):
    return max((layer for layer in CPP if name.startswith(f"{layer}/")), key=len)


def test_includes_point_one_way():
    assert {cpp_layer(name) for name in CPP_FILES} == CPP.keys()
    for name, text in CPP_FILES.items():
        layer = cpp_layer(name)
        allowed = CPP.keys() if name == "python/module.cpp" else CPP[layer] | {layer}
        assert set(map(cpp_layer, re.findall(r'#include "(.*)"', text))) <= allowed, name
        assert layer in WITH_TORCH or not re.search("#include <(ATen|c10|torch)/", text), name
        assert layer == "python" or "#include <pybind11" not in text, name


def imported_packages(text):
    """The first part of each name below torch_xla."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0)
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for top, *rest in ((prefix + each.name).split(".") for each in node.names):
                if top == "torch_xla":
                    yield rest[0] if rest else "__init__"


def test_imports_point_one_way():
    private = {name.partition("/")[0] for name in PYTHON_FILES if re.match("_[a-z]", name)}
    assert private == {*PYTHON, "_internal"}
    for name, text in PYTHON_FILES.items():
        package = name.partition("/")[0]
        # The self-test uses Lockstep as a program does.
        if package in PYTHON and name != "_diagnosis/doctor.py":
            assert set(imported_packages(text)) <= set(PYTHON[: PYTHON.index(package) + 1]), name


@pytest.mark.parametrize(
    ("files", "pattern", "homes"),
    [
        (
            CPP_FILES,
            r'(?i)"(cpu|cuda|gpu|tpu|host)"|\b(cpu|cuda|tpu)::',
            ("cpu/", "python/module.cpp"),
        ),
        (CPP_FILES, r"(->|client\(\)\.)platform\(\)", ("runtime/process.cpp",)),
        (CPP_FILES, r"dynamic_cast<[^>]*Platform|__builtin_cpu_|mmintrin|mallopt", ("cpu/",)),
        (CPP_FILES, r'"(stablehlo|chlo)\.', ("stablehlo/",)),
        (CPP_FILES, r"\b(get|set|unset)env\b", ("runtime/settings.cpp",)),
        (
            PYTHON_FILES,
            r'"(CPU|CUDA|GPU|TPU)"|_plugins(\.| import .*)(cpu|cuda|tpu)',
            ("_plugins/", "_preflight/compiler.py"),
        ),
        (PYTHON_FILES, r"(device_type\(\)|current\(\)\.name) (==|!=|in|not in) ", ()),
        (PYTHON_FILES, r"os\.(environ|getenv)", ("_settings/environment.py", "utils/utils.py")),
        (
            PYTHON_FILES,
            r"\bread_(text|int|flag|choice|path|options)\([^)]",
            ("_settings/", "_plugins/"),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_only_its_home_knows(files, pattern, homes):
    found = {name for name, text in files.items() if re.search(pattern, text)}
    assert not {name for name in found if not name.startswith(homes)}
    assert bool(found) == bool(homes)
