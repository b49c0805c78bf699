"""The manual's links lead somewhere."""

import re

from support import ROOT


def test_every_link_leads_somewhere_and_the_readme_has_every_page():
    pages = sorted((ROOT / "docs").glob("*.md"))
    reached = set()
    for page in [ROOT / "README.md", *pages]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            reached.add(target)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
    assert reached >= {ROOT / "docs/api.md", *pages}
    assert [page.name for page in pages if f"docs/{page.name}" not in (ROOT / "README.md").read_text()] == []
