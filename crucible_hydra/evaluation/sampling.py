"""Samples many answers side by side, and counts the tokens of all that was sent."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future

from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.session import Sampler, Session
from crucible_hydra.tinker.values import SampledSequence, SamplingParams

Request = tuple[Sequence[int], SamplingParams]


def sample_each(
    session: Session, sampler: Sampler, requests: Sequence[Request], charge: Callable[[Usage], None]
) -> list[SampledSequence]:
    """`charge` gets what they used, also if a request fails."""
    sent: list[Future[list[SampledSequence]]] = []
    answers: list[SampledSequence] = []
    try:
        sent.extend(session.sample(prompt, params, sampler=sampler) for prompt, params in requests)
        answers.extend(future.result()[0] for future in sent)
        return answers
    finally:
        used = [Usage.of_sample(len(prompt), answer) for (prompt, _), answer in zip(requests, answers, strict=False)]
        # A request whose answer was not read may have been generated in full.
        used += [Usage(prefill=len(ids), sample=most.max_tokens) for ids, most in requests[len(answers) : len(sent)]]
        charge(sum(used, Usage()))
