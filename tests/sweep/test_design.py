from crucible_hydra.commands.configure import checking_composer
from crucible_hydra.config.rates import supervised_rate
from crucible_hydra.sweep import design
from crucible_hydra.sweep.design import Design


def test_a_stored_sweep_keeps_its_ranking_its_expiry_and_each_trials_rate(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    models = ["Qwen/Qwen3-8B", "meta-llama/Llama-3.2-1B"]
    words = ["sweep.name=s", "method=dpo", "eval.scorers=[exact_match]", f"model.name={','.join(models)}"]
    started = {"checkpoint.metric": "eval/loss", "checkpoint.ttl_seconds": 604800}
    header = {"identity": started | {"optimizer.learning_rate": supervised_rate(models[0])}}
    monkeypatch.setattr(design, "stored_header", lambda _: header)
    stored = Design.of(checking_composer(None), words)
    trials = [stored.config(point) for point in stored.space.grid()]
    rates = [trial.optimizer.learning_rate for trial in trials]
    assert rates == [supervised_rate(model) for model in models] and len(set(rates)) == 2
    assert all(started.items() <= trial.flatten().items() for trial in trials)
