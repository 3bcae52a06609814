"""MkDocs hooks. Pages link to files as they lie in the repository, and these bring them into the site."""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, Files, InclusionLevel

from docs._scripts import reference, tasks
from docs._scripts.examples import ROOT
from sensegym.board.publication import repository_address

# By path in the repository: the pages that lie outside docs/, and where the site has them.
OUTER_PAGES = {
    "README.md": "about.md",
    "CHANGELOG.md": "changelog.md",
    "leaderboard/SUBMITTING.md": "submitting.md",
}
BOARD_FILES = ("*.html", "*.css", "*.gif", "sensegym.*", "schedulers/*")
# Code comes first, so that nothing in it is taken for a link.
LINK = re.compile(r'^```(?s:.*?)^```|`[^`\n]*`|(?P<lead>\]\(|src=")(?P<path>(?!\w+:)[^)"#\s]+)', re.MULTILINE)
GENERATED = re.compile(r"<!-- generated: (\w+) -->")


def on_config(config: MkDocsConfig) -> None:
    if repository := repository_address():
        config.repo_url, config.repo_name = repository, "Repository"


def _source_page(path: str) -> str:
    code = (ROOT / path).read_text("utf-8")
    language = Path(path).suffix.removeprefix(".") or "text"
    return f"---\nsearch:\n  exclude: true\n---\n\n# {path}\n\n`````{language}\n{code}`````\n"


def _place(path: str, files: Files, config: MkDocsConfig) -> str:
    """Where the site has a file of the repository. A source file gets a page when it is first linked."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    if path in OUTER_PAGES:
        return OUTER_PAGES[path]
    on_board = path.replace("leaderboard/", "board/", 1).replace("README.md", "index.html")
    if on_board in files.src_uris:
        return on_board
    if not (ROOT / path).is_file():
        raise PluginError(f"a page links to {path}, which is not a file")
    # Without a leading dot, as in .github: some site generators skip hidden directories.
    if (place := f"source/{path.removeprefix('.')}.md") not in files.src_uris:
        unlisted = InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, place, content=_source_page(path), inclusion=unlisted))
    return place


def _relinked(text: str, origin: str, files: Files, config: MkDocsConfig) -> str:
    """The page that lies at `origin` in the repository, with its links leading through the site."""
    folder = posixpath.dirname(_place(origin, files, config))

    def relink(match: re.Match[str]) -> str:
        if not match["path"]:
            return match[0]
        target = posixpath.normpath(posixpath.join(posixpath.dirname(origin), match["path"]))
        return match["lead"] + posixpath.relpath(_place(target, files, config), folder or ".")

    return LINK.sub(relink, text)


def _link_to_site(html: str, uri: str) -> str:
    """Return the board's page at `uri`, with its links to the manual's sources leading to their pages."""
    repository = re.escape(f"{repository_address()}/blob/HEAD/")
    link = rf'href="(?:(?:\.\./)+|{repository})docs/([\w/-]+)\.md'
    return re.sub(link, rf'href="{"../" * uri.count("/")}\1.html', html)


@event_priority(100)  # Before the navigation is built.
def on_files(files: Files, config: MkDocsConfig) -> None:
    texts = {f"docs/{page.src_uri}": page.content_string for page in files.documentation_pages()}
    texts |= {path: (ROOT / path).read_text("utf-8") for path in OUTER_PAGES}
    board = ROOT / "leaderboard"
    for path in (path for pattern in BOARD_FILES for path in board.glob(pattern)):
        uri = f"board/{path.relative_to(board).as_posix()}"
        content = _link_to_site(path.read_text("utf-8"), uri) if path.suffix == ".html" else path.read_bytes()
        files.append(File.generated(config, uri, content=content))

    pictures: dict[str, bytes] = {}
    parts = {
        "commands": reference.commands(),
        "schedulers": reference.schedulers(),
        "tasks": tasks.tasks(pictures),
    }
    for origin, text in texts.items():
        whole = GENERATED.sub(lambda match: "\n\n".join(parts[match[1]]), text)
        place = _place(origin, files, config)
        if origin in OUTER_PAGES:
            files.append(File.generated(config, place, content=""))
        files.src_uris[place].content_string = _relinked(whole, origin, files, config)
    for name, png in pictures.items():
        files.append(File.generated(config, f"reference/{name}", content=png))
