"""A test's patch of the package takes effect, or else fails. It never silently does nothing."""

import ast
from importlib.util import resolve_name

from manual import ROOT

PACKAGE_FILES = sorted(ROOT.glob("fsdp_ema/**/*.py"))
PATCHING_FILES = sorted([*ROOT.glob("tests/**/*.py"), *ROOT.glob("tools/**/*.py")])


def dotted(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = set(map(dotted, PACKAGE_FILES))


def nodes_of(file):
    return list(ast.walk(ast.parse(file.read_text())))


def modules_imported_by(nodes):
    """The package's modules that a file imports, by the names that it gives them."""
    found = {}
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                if (module := f"{node.module}.{alias.name}") in MODULES:
                    found[alias.asname or alias.name] = module
    return found


def test_nothing_assigns_to_a_module_of_the_package():
    """After a constant has moved, an assignment still succeeds. `patch.object` does not."""
    assignments = []
    for file in PATCHING_FILES:
        modules = modules_imported_by(nodes := nodes_of(file))
        for node in nodes:
            is_assigned = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_assigned and ast.unparse(node.value) in modules:
                assignments.append(f"{file.name}: {ast.unparse(node)}")
    assert assignments == []


def patched_names():
    """Each (module, name) that is given to `patch.object` or to `monkeypatch.setattr`."""
    for file in PATCHING_FILES:
        modules = modules_imported_by(nodes := nodes_of(file))
        for node in nodes:
            if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute):
                continue
            if node.func.attr in ("object", "setattr"):
                owner, name = node.args[:2]
                if ast.unparse(owner) in modules and isinstance(name, ast.Constant):
                    yield modules[ast.unparse(owner)], name.value


def copied_names():
    """Each (module, name) that the package takes with `from module import name`."""
    for file in PACKAGE_FILES:
        for node in nodes_of(file):
            if isinstance(node, ast.ImportFrom) and node.level:
                relative_name = "." * node.level + (node.module or "")
                module = resolve_name(relative_name, dotted(file.parent))
                yield from ((module, alias.name) for alias in node.names)


def test_no_patched_name_has_a_copy_that_the_patch_would_miss():
    patched = set(patched_names())
    assert len(patched) > 20
    assert patched & set(copied_names()) == set()
