"""What reading found. Sources are held by number, because a cache entry outlives its files' names."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from crucible_hydra.data.files.sources import Source, locate

NAMED_ROWS = 5

Place = tuple[int, int, str]
"""The source's number, the record's position, and a detail."""


@dataclass
class Findings:
    read: int = 0
    given_system: int = 0
    """Rows that received data.system."""
    images: int = 0
    image_tokens: int = 0
    files: dict[str, list[int] | None] = field(default_factory=dict)
    """The picture files that rows name, each with its `file_stamp`."""
    drops: dict[str, int] = field(default_factory=dict)
    notes: dict[str, int] = field(default_factory=dict)
    places: dict[str, list[Place]] = field(default_factory=dict)
    about_sources: list[tuple[int, str]] = field(default_factory=list)
    silenced: list[str] = field(default_factory=list)
    """The names in data.ignore_fields that had an effect."""

    def warn(self, source: int, remark: str) -> None:
        self.about_sources.append((source, remark))

    def drop(self, reason: str, place: Place) -> None:
        self._count(self.drops, reason, place)

    def note(self, remark: str, place: Place) -> None:
        """A second line of the remark is advice, which follows the places."""
        self._count(self.notes, remark, place)

    def _count(self, counts: dict[str, int], key: str, place: Place) -> None:
        counts[key] = counts.get(key, 0) + 1
        if counts[key] <= NAMED_ROWS:
            self.places.setdefault(key, []).append(place)

    def lines(self, sources: Sequence[Source]) -> list[str]:
        def where(key: str, count: int) -> str:
            named = []
            previous = None
            for source, position, detail in self.places[key]:
                place = locate(sources[source], position)
                if source == previous:
                    place = place.rpartition(", ")[2]
                named.append(f"{place} ({detail})" if detail else place)
                previous = source
            return "; ".join(named) + (f"; and {count - len(named):,} more" if count > len(named) else "")

        def noted(key: str, count: int) -> str:
            remark, _, advice = key.partition("\n")
            return f"{remark}, in {count_rows(count)}: {where(key, count)}. {advice}".rstrip()

        return [
            *(f"{sources[source].name} {remark}" for source, remark in self.about_sources),
            *(
                f"Dropped {count_rows(count)}, {reason}: {where(reason, count)}."
                for reason, count in self.drops.items()
            ),
            *(noted(remark, count) for remark, count in self.notes.items()),
        ]


def count_rows(count: int) -> str:
    return f"{count:,} row{'' if count == 1 else 's'}"
