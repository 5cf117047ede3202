"""Samples many answers side by side, and counts the tokens of all that was sent."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future

from crucible_hydra.tinker.session import Sampler, Session
from crucible_hydra.tinker.values import SampledSequence, SamplingParams

Request = tuple[Sequence[int], SamplingParams]


def sample_each(
    session: Session, sampler: Sampler, requests: Sequence[Request], charge: Callable[[int, int], None]
) -> list[SampledSequence]:
    """`charge` gets the prompt tokens and the sampled ones, also if a request fails."""
    sent: list[Future[list[SampledSequence]]] = []
    answers: list[SampledSequence] = []
    try:
        sent.extend(session.sample(prompt, params, sampler=sampler) for prompt, params in requests)
        answers.extend(future.result()[0] for future in sent)
        return answers
    finally:
        # A request whose answer was not read may have been generated in full.
        unread = sum(params.max_tokens for _, params in requests[len(answers) : len(sent)])
        prefill = sum(len(prompt) for prompt, _ in requests[: len(sent)])
        charge(prefill, unread + sum(len(answer.tokens) for answer in answers))
