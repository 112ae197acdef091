import inspect
import pkgutil
import re

from packing.compat.lookup import PrivateName
from packing.runtime import compat
from tests.support import ROOT


def has_attribute(class_path, name):
    owner = pkgutil.resolve_name(class_path)
    # An attribute of an instance shows only in the source.
    return hasattr(owner, name) or bool(re.search(rf"(self\.|\n    ){name}\s*[:=]", inspect.getsource(owner)))


def test_every_private_ray_name_is_still_there():
    names = [value for value in vars(compat).values() if isinstance(value, PrivateName)]
    assert len(names) > 10
    for name in names:
        name.get()


def test_every_private_attribute_of_rays_objects_is_still_there():
    attributes = [(class_path, name) for class_path, names in compat.PRIVATE_ATTRIBUTES.items() for name in names]
    assert len(attributes) > 10
    assert [attribute for attribute in attributes if not has_attribute(*attribute)] == []
    assert not has_attribute("ray._private.node:Node", "start_nothing")


def test_no_other_file_uses_one():
    files = [
        file for file in (ROOT / "packing").rglob("*.py") if re.search(r"\bray\b[\w.]*\.(_|v2\b)", file.read_text())
    ]
    assert files == [ROOT / "packing/runtime/compat.py"]
