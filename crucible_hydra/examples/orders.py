"""The environment and reward of `+experiment=tools`: an order's status can be learnt only by looking it up."""

from typing import Any

STATUSES = ("packed", "shipped", "delayed", "delivered")


class Orders:
    def reset(self, order: int | None = None, status: str = "", **_: Any) -> None:
        """A question that someone types has no row, and may be about any order."""
        self._order, self._status, self._found = order, status, False

    def track(self, order: int) -> str:
        """Gives the status of an order.

        Args:
            order: The order's number.
        """
        if self._order is None:
            return STATUSES[order % len(STATUSES)]
        if order != self._order:
            raise LookupError(f"This customer has no order {order}.")
        self._found = True
        return self._status

    def get_reward(self) -> float:
        return float(self._found)


def tells_status(completions: list[list[dict[str, Any]]], status: list[str], **_: Any) -> list[float]:
    """1 if the last message is the model's own, and names the true status and no other."""
    answers = [messages[-1]["content"] if messages[-1]["role"] == "assistant" else "" for messages in completions]
    return [
        float([word for word in STATUSES if word in answer.lower()] == [truth])
        for answer, truth in zip(answers, status, strict=True)
    ]
