import ast
from pathlib import Path

import botorch_empirical

ROOT = Path(botorch_empirical.__file__).parent
LAYERS = [
    {"draws", "errors"},
    {"gaussian", "storage"},
    {"data"},
    {"em"},
    {"models"},
    {"learning"},
    {"curves", "ranked", "selection"},
    {"workflow"},
    {"examples", "integrations", "plotting"},
    {"report"},
    {"cli"},
    {"__init__", "__main__"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def test_imports_point_down():
    upward = []
    for path in ROOT.rglob("*.py"):
        own = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            package, _, rest = (getattr(node, "module", None) or "").partition(".")
            other = rest.partition(".")[0] or own
            if package == ROOT.name and other != own and DEPTH[other] >= DEPTH[own]:
                upward.append((path.name, node.module))
    assert upward == [("container.py", "botorch_empirical.models.em_gp")]


def test_every_public_name_loads_and_is_in_the_reference():
    reference = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
    for name in botorch_empirical.__all__:
        assert vars(botorch_empirical)[name].__name__ == name
        assert f"`{name}" in reference
