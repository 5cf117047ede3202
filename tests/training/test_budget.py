import pytest

from crucible_hydra import BudgetError, load_config
from crucible_hydra.config.schema import PriceConfig
from crucible_hydra.spending.budget import Budget, Ledger
from crucible_hydra.spending.prices import Usage, price_of
from crucible_hydra.tinker.session import Session
from tests.lab import command, reported

# A dollar a token.
PRICES = ("model.price.train=1e6", "model.price.prefill=1e6", "model.price.sample=1e6")
SCORED = ("eval.scorers=[exact_match]", "data.test=test.jsonl")


@pytest.fixture
def sent(monkeypatch):
    """Tokens as they reach the session, counted apart from the budget."""
    counts = {"forward_backward": 0, "forward": 0, "sample": 0, "generated": []}

    def count(name, tokens):
        real = getattr(Session, name)

        def counting(self, first, *rest, **options):
            counts[name] += tokens(first)
            future = real(self, first, *rest, **options)
            counts["generated"] += [future] * (name == "sample")
            return future

        monkeypatch.setattr(Session, name, counting)

    for name in ("forward_backward", "forward"):
        count(name, lambda data: sum(len(datum.tokens) for datum in data))
    count("sample", len)
    return counts


def total(sent):
    generated = sum(len(future.result()[0].tokens) for future in sent["generated"])
    return sent["forward_backward"] + sent["forward"] + sent["sample"] + generated


def test_a_run_sends_what_its_plan_says_and_that_budget_suffices(lab, sent, monkeypatch):
    overrides = (*PRICES, *SCORED, "trainer.epochs=2", "trainer.max_steps=9")
    with monkeypatch.context() as patch:
        patch.delenv("TINKER_API_KEY")
        plan = reported("plan", *lab.base, *overrides)
    assert total(sent) == 0 and lab.all_runs() == []
    assert plan["rows"] == {"read": 30, "train": 22, "eval": 8, "dropped": 0}
    result = lab.train(*overrides, f"trainer.budget_usd={plan['cost_usd']}")
    assert (plan["steps"], plan["train_tokens"]) == (result.steps, sent["forward_backward"]) == (9, result.train_tokens)
    assert (plan["eval_tokens"], plan["prefill_tokens"]) == (sent["forward"], sent["sample"])
    assert result.cost_usd == pytest.approx(total(sent)) == lab.history(result.run_id, "cost/usd")[9]
    assert result.cost_usd <= plan["cost_usd"]


def test_the_budget_stops_before_it_is_passed_and_the_run_resumes(lab, sent):
    overrides = (*lab.base, *PRICES, *SCORED, "trainer.epochs=2", "eval.every=4")
    whole = reported("plan", *overrides)["cost_usd"]
    printed = command(*overrides, f"trainer.budget_usd={whole * 0.7}")
    (run,) = lab.all_runs()
    assert printed.status == 3 and f"resume {run.id}" in printed.err
    assert whole * 0.4 < total(sent) <= whole * 0.7
    stopped_at = max(lab.history(run.id, "train/loss"))
    assert run.status == "KILLED" and max(record.step for record in lab.records(run.id)) == stopped_at < 12

    before = total(sent)
    assert command("resume", run.id).status == 3 and total(sent) == before
    result = reported("resume", run.id, f"trainer.budget_usd={whole * 2}")
    assert result["steps"] == 12 and result["cost_usd"] == pytest.approx(total(sent))
    assert set(result["test"]) == {"base", "best"}


def test_python_callers_get_a_budget_error(lab):
    with pytest.raises(BudgetError, match="Stopped by the budget"):
        lab.train(*PRICES, "trainer.budget_usd=1200")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [(["trainer.budget_usd=1"], "model.price.train"), ([*PRICES, "trainer.budget_usd=1"], "does not cover one step")],
)
def test_a_budget_that_cannot_work_is_refused(lab, overrides, message):
    printed = command(*lab.base, *overrides)
    assert printed.status == 2 and message in printed.err and lab.all_runs() == []


def test_work_lost_to_a_crash_stays_counted(tmp_path):
    price = PriceConfig(train=1e6, prefill=1e6, sample=1e6)
    dying = Budget(price, Ledger(tmp_path), "run")
    dying.charge(Usage(train=5))
    dying.hold(Usage(sample=3))
    resumed = Budget(price, Ledger(tmp_path), "run", limit=10)
    assert resumed.spent == 8
    assert not resumed.reserve(Usage(train=3)) and resumed.reserve(Usage(train=2))


def test_work_without_a_price_is_counted_once_one_is_given(tmp_path):
    budget = Budget(PriceConfig(train=1e6), Ledger(tmp_path), "run")
    budget.charge(Usage(train=5))
    assert budget.spent == 5
    budget.hold(Usage(prefill=2, sample=30))
    budget.settle(Usage(prefill=2, sample=30), Usage(prefill=2, sample=4))
    assert budget.spent is None and Budget(PriceConfig(train=1e6), Ledger(tmp_path), "run").spent is None
    assert Budget(PriceConfig(train=1e6, prefill=1e6, sample=1e6), Ledger(tmp_path), "run").spent == 11


def test_prices_follow_the_model():
    def train_price(*overrides):
        return price_of(load_config("+experiment=gsm8k", "data=custom", *overrides)).train

    assert train_price() == 0.44
    assert train_price("model.name=openai/gpt-oss-20b") == 0.396
    assert train_price("model.name=someone/else") is None
    assert train_price("model.price.train=2") == 2
    assert train_price("service=local") == 0
