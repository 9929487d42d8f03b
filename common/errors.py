"""Mistakes that the user can put right, and the tally of bad samples."""

import logging
from collections import defaultdict

log = logging.getLogger("quartet")


class UserError(Exception):
    """A bad path, option or file. It is shown as one message, without a traceback, and the exit code is 2."""


class Skipped:
    """The samples that a reader left out, by reason. A few are a warning; many are an error."""

    def __init__(self, source: object) -> None:
        self.source = source
        self.names: dict[str, list[str]] = defaultdict(list)

    def __len__(self) -> int:
        return sum(len(names) for names in self.names.values())

    def add(self, name: object, reason: str) -> None:
        self.names[reason].append(str(name))

    def report(self, kept: int, max_share: float = 0.5) -> None:
        """Warn about what was skipped; refuse if nothing is left or more than `max_share` of the samples went."""
        reasons = "; ".join(
            f"{len(names)} x {reason} ({', '.join(names[:3])}{', ...' if len(names) > 3 else ''})"
            for reason, names in self.names.items()
        )
        total = kept + len(self)
        if total == 0:
            raise UserError(f"{self.source} holds no samples.")
        if kept == 0 or len(self) > max_share * total:
            raise UserError(
                f"{self.source}: {len(self)} of {total} samples are unusable: {reasons}. Fix or remove them."
            )
        if reasons:
            log.warning(f"{self.source}: skipped {len(self)} of {total}: {reasons}")
