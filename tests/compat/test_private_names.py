"""Private names of other libraries: each exists in the installed version, and all are in compat/."""

import ast
import importlib
import pkgutil
import types

import pytest

import packing.compat
from packing.compat.lookup import MissingPrivateName, PrivateName, replaced_attribute
from tests.support import ROOT

MODULES = [
    importlib.import_module(f"packing.compat.{info.name}") for info in pkgutil.iter_modules(packing.compat.__path__)
]
DECLARED = sorted({name.path for module in MODULES for name in vars(module).values() if isinstance(name, PrivateName)})
OUTSIDE_COMPAT = [
    file for file in sorted(ROOT.glob("packing/**/*.py")) if "compat" not in (file.parent.name, file.stem)
]
PUBLIC_DESPITE_UNDERSCORE = {"_replace", "_asdict", "_fields", "_exit"}  # of named tuples, and os._exit


def is_private(name):
    return name.startswith("_") and not name.startswith("__") and name not in PUBLIC_DESPITE_UNDERSCORE


def private_uses(source):
    """Imports of private names from other packages, and private attributes that the file does not itself define."""
    nodes = list(ast.walk(ast.parse(source)))
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    defined |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    defined |= {node.attr for node in attributes if ast.unparse(node.value) == "self"}
    uses = [ast.unparse(node) for node in attributes if is_private(node.attr) and node.attr not in defined]
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            parts = [part for alias in node.names for part in f"{getattr(node, 'module', '')}.{alias.name}".split(".")]
            if "unittest" in parts or ("packing" not in parts and any(map(is_private, parts))):
                uses.append(ast.unparse(node))
    return uses


def test_the_names_of_torch_and_transformers_are_found():
    assert {"torch", "transformers"} <= {path.replace(":", ".").partition(".")[0] for path in DECLARED}


@pytest.mark.parametrize("path", DECLARED)
def test_each_private_name_exists(path):
    PrivateName(path).get()


def test_no_other_file_uses_a_private_name():
    assert len(OUTSIDE_COMPAT) > 100
    uses = {str(file.relative_to(ROOT)): private_uses(file.read_text()) for file in OUTSIDE_COMPAT}
    assert {file: names for file, names in uses.items() if names} == {}


@pytest.mark.parametrize(
    "line",
    [
        "from torch.utils._pytree import tree_map",
        "import torch._dynamo",
        "config._attn_implementation",
        "from unittest import mock",
    ],
)
def test_such_a_use_would_be_seen(line):
    assert private_uses(line) == [line]


def test_a_missing_name_is_an_error_that_names_its_library():
    with pytest.raises(MissingPrivateName, match=r"The installed torch has no torch\._dynamo:gone"):
        PrivateName("torch._dynamo:gone").get()


def test_a_replaced_attribute_comes_back_as_it_was_whether_own_or_inherited():
    class Base:
        @staticmethod
        def inherited():
            return 1

    class Derived(Base):
        pass

    holder = types.SimpleNamespace(value=1)
    with pytest.raises(KeyError), replaced_attribute(Derived, "inherited", 2), replaced_attribute(holder, "value", 2):
        assert (Derived.inherited, Base.inherited(), holder.value) == (2, 1, 2)
        raise KeyError
    assert "inherited" not in vars(Derived) and (Derived().inherited(), holder.value) == (1, 1)
