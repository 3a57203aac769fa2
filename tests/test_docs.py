import re
from pathlib import Path
from unittest import mock

import pytest

from ann_accel.core.activations import ACTIVATIONS
from ann_accel.core.losses import LOSSES

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_the_examples_run_and_their_assertions_hold(page):
    source = "\n".join(examples(page))
    assert "assert" in source
    with mock.patch.dict(ACTIVATIONS), mock.patch.dict(LOSSES):
        exec(compile(source, page.name, "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        text = (page.parent / file if file else page).read_text("utf-8")
        headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
        assert section in ["", *(heading.replace(" ", "-") for heading in headings)]
