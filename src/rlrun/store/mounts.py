"""What has to be mounted for paths to read the same inside a container."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

_MOST_LINKS = 8


def with_link_targets(folder: str) -> list[str]:
    """The folder, and where the links in it lead. In the hub's cache, a model's files are all links."""
    links = _links_in(folder)
    if all(_leads_as_it_reads(link) for link in links):
        ways = [folder]
    else:  # `..` is relative to where the folder really is, so the link to the folder has to stay a link.
        link = next(filter(os.path.islink, [folder, *map(str, Path(folder).parents)]), folder)
        real = os.path.realpath(folder)
        ways, links = [os.path.dirname(link), os.path.realpath(link), real], _links_in(real)
    targets = [hop for link in links for hop in _hops(link)]
    shared = Counter(os.path.dirname(target) for target in set(targets) if os.path.isfile(target))
    return [*ways, *(os.path.dirname(target) if shared[os.path.dirname(target)] > 1 else target for target in targets)]


def outermost(paths: Iterable[str]) -> list[str]:
    """Without those that another shows already. One that is a link inside another is replaced by where it leads."""
    distinct = [path for path in dict.fromkeys(paths) if path != os.sep]

    def is_inside(path: str) -> bool:
        return any(path.startswith(f"{other}/") for other in distinct)

    def is_shown(path: str) -> bool:
        return any(os.path.realpath(path).startswith(f"{os.path.realpath(other)}/") for other in distinct)

    kept = (path for path in distinct if not (is_inside(path) and is_shown(path)))
    return list(dict.fromkeys(os.path.realpath(path) if is_inside(path) else path for path in kept))


def _links_in(folder: str) -> list[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return sorted(entry.path for entry in entries if entry.is_symlink() and os.path.exists(entry))
    return []


def _target(link: str) -> str:
    return os.path.normpath(os.path.join(os.path.dirname(link), os.readlink(link)))


def _leads_as_it_reads(link: str) -> bool:
    return os.path.exists(_target(link)) and os.path.samefile(link, _target(link))


def _hops(link: str) -> Iterator[str]:
    for _ in range(_MOST_LINKS):
        if os.path.islink(link) and os.path.exists(link := _target(link)):
            yield link
