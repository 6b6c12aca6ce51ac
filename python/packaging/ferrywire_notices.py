"""The licence notices of the crates that are compiled into a wheel."""

import tomllib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

_NAMES = ("license", "licence", "copying", "copyright", "notice")
_HEAD = """\
ferrywire's programs and libraries hold Rust's standard library (Apache-2.0 OR MIT, copyright The
Rust Project Contributors), and are built with these crates. Their notices follow.

"""


def notices(manifests: Iterable[Path]) -> str:
    """Each text stands once, under the files that have it. Bundled C sources are searched too."""
    crates = []
    holders: dict[str, list[str]] = defaultdict(list)
    for manifest in sorted(manifests):
        package = tomllib.loads(manifest.read_text("utf-8"))["package"]
        crate = f"{package['name']}-{package['version']}"
        crates.append(f"{crate}: {package.get('license', 'see below')}\n")
        for file in sorted(manifest.parent.rglob("*")):
            if file.name.lower().startswith(_NAMES) and file.is_file():
                text = file.read_text("utf-8", "replace").strip()
                holders[text].append(f"{crate}/{file.relative_to(manifest.parent)}\n")
    rule = "=" * 80
    sections = (f"\n{rule}\n{''.join(files)}{rule}\n\n{text}\n" for text, files in holders.items())
    return _HEAD + "".join(crates) + "".join(sections)
