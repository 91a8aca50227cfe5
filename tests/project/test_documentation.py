"""The examples in the docstrings, the README and the manual run as written."""

import doctest
import inspect
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import ROOT

import jaxopt_kernels as jk

pytestmark = pytest.mark.version_sensitive

PAGES = [
    path
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in path.read_text()
]


PUBLIC = {name: getattr(jk, name) for name in jk.__all__ if name != "extend"}
PUBLIC |= {f"extend.{name}": getattr(jk.extend, name) for name in jk.extend.__all__}


def test_every_docstring_lists_its_arguments():
    functions = [*filter(inspect.isfunction, PUBLIC.values()), jk.MultiSteps, jk.extend.Slot]
    for function in functions:
        listed = re.findall(
            r"^    \**(\w+): ", inspect.getdoc(function).partition("Args:")[2], re.M
        )
        assert listed == list(inspect.signature(function).parameters), function


def test_the_api_reference_has_every_public_name():
    listed = re.findall(r"^::: jaxopt_kernels\.(\S+)", (ROOT / "docs/api.md").read_text(), re.M)
    assert sorted(listed) == sorted(PUBLIC)


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"jax": jax, "jnp": jnp, "optax": optax, "jk": jk}
    test = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, None)
    with jnp.printoptions(precision=3):
        failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted > 0
    assert failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(block, page.name, "exec"), names)
    assert "jk" in names


def test_every_link_leads_to_a_page_and_heading():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [
                    re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings
                ], (page, anchor)
