"""Seeded fuzzing: whatever is typed, the result is a value or a ConfigError. FUZZ_SEED and FUZZ_SCALE look further."""

import builtins
import contextlib
import json
import os
import random
import re
import shutil

import pytest

import pipeline
from pipeline.base.dims import Dim
from pipeline.base.errors import Where
from pipeline.base.expressions import ExpressionError, compute
from pipeline.config.custom import DTYPE_FORMATS, parse_combination
from pipeline.config.layers import parse_assignments
from pipeline.config.templates import Filler
from pipeline.config.tree import read_yaml
from tests.harness import ROOT

SCALE = int(os.environ.get("FUZZ_SCALE", "1"))
CONFIGS = sorted(str(path.relative_to(ROOT / "configs")) for path in ROOT.glob("configs/*/*.yaml"))
JUNK = [
    *(None, True, 0, -1, 1, 3, 9, 2**31, 2**63 - 1, -(2**63), 10**29, 0.5, 1e308, "", " ", "x", "é", "\0", "a/b", "*"),
    *("batch", "batch // 0", "-batch", "batch ** 9", "$(", "$(batch)", "$(1 / 0)", "$([1])", "int8", "bool", "auto"),
    *([], [[]], [None], [0], [-1, -1], [1] * 9, ["x", "x"], [{}], {}, {"a": 1}, {"name": "x"}, {"min": 1}, {"": None}),
]
KEYS = "name op inputs outputs attrs weights when block repeat params blocks dims profiles overrides extends precision"
SYMBOLS = [*":-[]{},&*!|>'\"#%@`?\t\r\n \\$()\0\x85\ufeff", "<<: ", "&a ", "*a", "---\n", "\n  ", ": ", "- ", "\\ud800"]
ATOMS = "n m big text sizes table nope 0 1 2 -1 64 0.5 1e308 9223372036854775807 1j 'a' b'a' None True ... () [1] {}"
FORMS = [
    *(f"({{}} {op} {{}})" for op in ["+", "-", "*", "/", "//", "%", "**", "<", "==", "and", "or", "<<", "in", "@"]),
    *("-{}", "(not {})", "({} if {} else {})", "{}[{}]", "{}[{}:{}]", "min({}, {})", "max({})", "min()", "len({})"),
    *("ceil_div({}, {})", "({}).real", "(lambda: {})()", "[x for x in {}]", "f'{{{}}}'", "max(*{})", "({}", "{} {}"),
]


@pytest.fixture
def rng():
    return random.Random(os.environ.get("FUZZ_SEED", "0"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return shutil.copytree(ROOT / "configs", tmp_path_factory.mktemp("fuzz") / "configs")


def places(tree):
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(tree[key])


def accepted(path, text, *assignments):
    path.write_text(text, "utf-8")
    try:
        return bool(pipeline.validate(path, parse_assignments(assignments)).network.nodes)
    except pipeline.ConfigError as error:
        assert error.problems
        return False
    except Exception as error:
        error.add_note(f"{text}\n{assignments}")
        raise


@pytest.mark.parametrize("name", CONFIGS)
def test_changed_values(folder, rng, name):
    clean = json.dumps(read_yaml((ROOT / "configs" / name).read_bytes(), Where(name)))
    verdicts = set()
    for _ in range(150 * SCALE):
        tree = json.loads(clean)
        for _ in range(rng.randint(1, 2)):
            everywhere = list(places(tree))
            (parent, key), (other, other_key) = rng.choices(everywhere, k=2)
            value = json.loads(json.dumps(rng.choice(JUNK) if rng.random() < 0.75 else other[other_key]))
            if (action := rng.random()) < 0.1:
                del parent[key]
            else:
                parent[rng.choice(KEYS.split()) if action < 0.25 and isinstance(parent, dict) else key] = value
        verdicts.add(accepted((folder / name).with_name("fuzz.yaml"), json.dumps(tree)))
    assert False in verdicts


@pytest.mark.parametrize("name", CONFIGS)
def test_changed_characters_and_assignments(folder, rng, name):
    clean, path = (ROOT / "configs" / name).read_text(), (folder / name).with_name("fuzz.yaml")
    words = [*re.findall(r"\w+", clean), *KEYS.split(), "0", ""]
    verdicts = set()
    for _ in range(60 * SCALE):
        at = rng.randrange(len(clean))
        verdicts.add(accepted(path, clean[:at] + rng.choice(SYMBOLS) + clean[at + rng.randint(0, 3) :]))
        key = ".".join([rng.choice(KEYS.split()), *rng.choices(words, k=rng.randint(0, 3))])
        accepted(path, clean, f"{key}={rng.choice([json.dumps(rng.choice(JUNK)), rng.choice(SYMBOLS)])}")
    assert verdicts == {True, False}


def expression(rng, depth):
    if not depth or rng.random() < 0.2:
        return rng.choice(ATOMS.split())
    return rng.choice(FORMS).format(*(expression(rng, depth - 1) for _ in range(3)))


def test_expressions_alone_and_in_text_never_reach_eval(rng, monkeypatch):
    scope = read_yaml("{big: 4611686018427387904, text: abc, sizes: [1, 2], table: {a: 1}}", Where("scope"))
    scope |= {"n": Dim.named("n"), "m": Dim.named("m")}
    values = 0
    with monkeypatch.context() as patch:
        for name in ("eval", "exec"):
            patch.setattr(builtins, name, lambda *_: pytest.fail("text was run as Python"))
        for _ in range(5000 * SCALE):
            text = expression(rng, 3)
            with contextlib.suppress(ExpressionError):
                assert isinstance(compute(text, scope), int | float | str | list | dict | Dim)
                values += 1
            problems = []
            template = "".join(rng.choices([f"$({text})", text, "$(", ")", "$", "a."], k=rng.randint(1, 3)))
            assert (Filler(problems).fill(template, scope, Where("fuzz")) is None) == bool(problems)
    assert values > 500


def test_format_strings(rng):
    pieces = ["float16", "FP32", "int8", "half", ":", ":", "+", " ", "HWC8", "linear", "CHW4", "\0", "ß", "*", ","]
    parsed = 0
    for _ in range(5000 * SCALE):
        text = "".join(rng.choices(pieces, k=rng.randint(0, 5)))
        try:
            pairs = parse_combination(text, text.count("+") + rng.choice([1, 1, 2]))
        except ValueError as error:
            assert type(error) is ValueError
            continue
        assert len(pairs) == text.count("+") + 1 and all(layout in DTYPE_FORMATS[dtype] for dtype, layout in pairs)
        parsed += 1
    assert parsed > 100
