"""The docstrings from which the API reference is generated."""

import pytest
from build_api_reference import find_public_objects, has_public_constructor, load_package

import jaxgibbs as jg

PUBLIC_OBJECTS = dict(find_public_objects("jg", load_package()))
RESULT_TYPES = {"jg.Answer", "jg.Fit", "jg.Plan", "jg.Posterior"}  # Users do not construct these.


def get_sections(obj, kind):
    return [section for section in (obj.docstring.parsed if obj.docstring else []) if section.kind == kind]


def test_reference_covers_every_exported_name():
    assert {f"jg.{name}" for name in jg.__all__} | {"jg.Network.query", "jg.random.gamma"} <= set(PUBLIC_OBJECTS)


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_public_object_documents_its_parameters_and_return_value(name):
    obj = PUBLIC_OBJECTS[name]
    assert obj.docstring
    function = obj.all_members.get("__init__") if obj.is_class else obj
    if function is None or not function.is_function or (name in RESULT_TYPES and not has_public_constructor(obj)):
        return
    sections = get_sections(obj, "parameters") + get_sections(function, "parameters")
    documented = {parameter.name.lstrip("*") for section in sections for parameter in section.value}
    is_bound = function.parent.is_class and "staticmethod" not in function.labels
    assert documented == {parameter.name for parameter in list(function.parameters)[is_bound:]}
    assert obj.is_class or str(function.returns) == "None" or get_sections(obj, "returns")
