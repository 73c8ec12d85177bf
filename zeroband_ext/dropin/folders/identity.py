"""Which of a folder's claims are this island's."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from zeroband_ext.dropin.folders.claims import Claim

if TYPE_CHECKING:
    from zeroband_ext._session.session import Session

# An island that is given no name makes one up at each launch, after its host or its job.
HOST_NAME = r".*-[0-9a-f]{6}"
JOB_NAME = r"[0-9a-f]{6}-[0-9]+"


@dataclass(frozen=True)
class Identity:
    name: str
    index: int | None = None
    unnamed: bool = False
    live: frozenset[str] = frozenset()

    @staticmethod
    def of(session: "Session") -> "Identity":
        live = frozenset(
            island["name"] for island in session.islands()
        )  # It also updates the index.
        unnamed = not session.settings.island or bool(re.fullmatch(JOB_NAME, session.name))
        return Identity(session.name, session.index, unnamed, live)

    def owns(self, claim: Claim) -> bool:
        """An unnamed island knows its earlier self by the index, which comes round again."""
        return claim.island == self.name or (
            self.unnamed
            and claim.index == self.index
            and claim.island not in self.live
            and bool(re.fullmatch(f"{HOST_NAME}|{JOB_NAME}", claim.island or ""))
        )

    def subfolder_among(self, claims: dict[str, Claim]) -> str | None:
        own = [subfolder for subfolder, claim in claims.items() if self.owns(claim)]
        return min(own, key=lambda each: (claims[each].island != self.name, each), default=None)
