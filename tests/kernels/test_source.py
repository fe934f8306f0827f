"""Which edits make a cached library stale."""

import ast
import shutil

import pytest

from drgrpo_kernels import attention, library, linear, lookup, pointwise, sampling

VARIANTS = [
    attention.variants(4, 2, 64)[0],
    linear.variant(library.card_of("sm_90a"), 16, 128, 128),
    lookup.variant(128, 64),
    pointwise.variant("swiglu", 128),
    sampling.variant(320),
]
OPS = {variant.op for variant in VARIANTS}


@pytest.mark.parametrize(
    ("file", "addition", "stale"),
    [
        ("attention/attention_kernel.py", "TILE = 1", {"attention"}),
        ("sampling/__init__.py", "SEGMENT = 1", {"sampling"}),
        ("linear/ring.py", "DEPTH = 1", {"linear"}),
        ("device/columns.py", "LAST = 1", OPS),
        ("compiler.py", "OPTIONS = 1", OPS),
        ("device/ptx.py", '# A comment.\n"""A docstring."""', set()),
        ("attention/cases.py", "TILE_EDGES = ()", set()),
        ("verify/__init__.py", "LIMIT = 1", set()),
    ],
)
def test_an_edit_rebuilds_only_what_is_made_from_it(tmp_path, monkeypatch, file, addition, stale):
    pytest.importorskip("tvm_ffi")
    before = {variant: variant.path("sm_90a") for variant in VARIANTS}
    copy = shutil.copytree(library.PACKAGE, tmp_path / "package")
    (copy / file).write_text(f"{(copy / file).read_text()}{addition}\n")
    monkeypatch.setattr(library, "PACKAGE", copy)
    monkeypatch.setattr(library, "_source_hash", library._source_hash.__wrapped__)
    assert {v.op for v in VARIANTS if v.path("sm_90a") != before[v]} == stale


def imported_names(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_device_code_imports_only_what_its_hash_covers():
    for op in OPS:
        files = set(library.source_files(op))
        files -= {library.PACKAGE / op / "__init__.py", library.PACKAGE / "compiler.py"}
        names = [name.split(".") for file in files for name in imported_names(file)]
        assert {name[1] for name in names if name[0] == "drgrpo_kernels"} - {op} == {"device"}
