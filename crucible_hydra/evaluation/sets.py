"""Named sets of rows, and the scorers that can judge each of them."""

from collections import defaultdict
from collections.abc import Sequence

from crucible_hydra.data.split import Case, Split
from crucible_hydra.evaluation.scorers import Answer, Scorer, Scores
from crucible_hydra.spending.budget import Budget
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.session import Session


def sets_by_row(split: Split) -> dict[int, str]:
    return {row: name for name, rows in split.sets.items() for row in rows.tolist()}


class AppliedScorer:
    """A scorer on one split. It leaves out each set whose references it cannot use, but must fit one."""

    def __init__(self, scorer: Scorer, split: Split, cases: Sequence[Case], key: str) -> None:
        """`key` is the config key that chose the scorer."""
        self.name, self._scorer, self._sets, self._key = scorer.name, scorer, sets_by_row(split), key
        # An answer that is labelled bad is no reference, so only the good ones' rows can be scored against theirs.
        skips_bad = scorer.needs_reference and (split.labels > 0).any()
        self._skipped = {case.row for case in cases if skips_bad and split.labels[case.row] <= 0}
        references = [Answer.of(case) for case in cases if case.row not in self._skipped]
        groups: dict[str | None, list[Answer]] = defaultdict(list)
        if scorer.problem(references):
            for reference in references:
                groups[self._sets.get(reference.row)].append(reference)
        self._misfits = {name: reason for name, group in groups.items() if (reason := scorer.problem(group))}
        self._fits_none = bool(groups) and len(self._misfits) == len(groups)

    def judges(self, set_name: str | None) -> bool:
        return set_name not in self._misfits

    def _judges_row(self, row: int) -> bool:
        return row not in self._skipped and self.judges(self._sets.get(row))

    def problems(self) -> list[str]:
        if not self._fits_none:
            return []
        reasons = [f"{reason} in {name}" if name else reason for name, reason in self._misfits.items()]
        return [f"{self._key}: {self.name} {'; it '.join(reasons)}. Fix the data, or choose another scorer."]

    def warnings(self) -> list[str]:
        return [
            f"{self._key}: {self.name} leaves out {f'the set {name}' if name else 'the unnamed rows'}, as it {reason}."
            for name, reason in self._misfits.items()
        ]

    def usage(self, cases: Sequence[Case]) -> Usage:
        """The most that scoring one answer to each case can use."""
        return self._scorer.usage(Answer.of(case) for case in cases if self._judges_row(case.row))

    def score(self, answers: Sequence[Answer], session: Session | None = None, budget: Budget | None = None) -> Scores:
        """With an entry for every answer: None where it does not apply."""
        places = [place for place, answer in enumerate(answers) if self._judges_row(answer.row)]
        if not places:
            return Scores([None] * len(answers))
        judged = [answers[place] for place in places]
        scores = self._scorer.score_on(session, budget, judged) if session and budget else self._scorer.score(judged)
        values = dict(zip(places, scores.per_example, strict=True))
        faults = {name: [places[index] for index in found] for name, found in scores.faults.items()}
        return Scores([values.get(place) for place in range(len(answers))], faults)
