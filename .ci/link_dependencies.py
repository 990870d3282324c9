"""Give a new environment a package's declared dependencies, without installing them again.

Usage: python link_dependencies.py SITE_PACKAGES PACKAGE...

Each PACKAGE is looked up in SITE_PACKAGES, then in the environment that runs this script. Whatever
it requires, directly or not, is linked from that environment into SITE_PACKAGES. Nothing else is,
so an import that the package does not declare fails there, as it would for a user.
"""

import sys
from importlib.metadata import Distribution
from pathlib import Path

from packaging.requirements import Requirement


def link(requirement, site, seen):
    if str(requirement) in seen:
        return
    seen.add(str(requirement))
    found = next(Distribution.discover(name=requirement.name, path=[str(site), *sys.path]), None)
    if found is None:
        sys.exit(f"{requirement} is not installed: add it to requirements-dev.txt")
    if not requirement.specifier.contains(found.version, prereleases=True):
        sys.exit(f"{requirement} is required, but {found.version} is installed")

    for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
        if not (site / name).exists():
            (site / name).symlink_to(found.locate_file(name))

    extras = ["", *requirement.extras]
    for needed in map(Requirement, found.requires or ()):
        if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in extras):
            link(needed, site, seen)


if __name__ == "__main__":
    site, *packages = sys.argv[1:]
    for package in packages:
        link(Requirement(package), Path(site), set())
