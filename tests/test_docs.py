import re

import pytest
from processes import run_forked
from project_files import ROOT, doc_examples

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# Their examples need other files, so tests/export and test_extending.py run them.
RUN_ELSEWHERE = ("deployment.md", "extending.md")
WITH_EXAMPLES = [page for page in PAGES if doc_examples(page) and page.name not in RUN_ELSEWHERE]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    """In a process of its own, since an example may change what `import spconv` gives."""
    (tmp_path / "example.py").write_text("\n".join(doc_examples(page)))
    assert "error:" not in run_forked("example", cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
