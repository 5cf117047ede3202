from tests.tinker.conftest import short_delays
from tests.training.test_budget import sent

__all__ = ["sent", "short_delays"]
