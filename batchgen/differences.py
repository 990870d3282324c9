"""How two sets of settings differ, in words."""

from typing import Any

from batchgen.errors import shown


def differences(
    old: dict[str, Any], new: dict[str, Any], wording: str = "was {} and is now {}"
) -> dict[str, str]:
    """For each name whose value has changed, a phrase that says how. Absent means null."""
    changed = {}
    for name in {**old, **new}:
        before, after = old.get(name), new.get(name)
        if before == after:
            continue
        if isinstance(before, dict) and isinstance(after, dict):
            changed[name] = f"{name} differs in {', '.join(list(differences(before, after))[:5])}"
        else:
            was, now = ("unset" if x is None else shown(x) for x in (before, after))
            changed[name] = f"{name} {wording.format(was, now)}"
    return changed
