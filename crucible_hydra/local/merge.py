"""Folds an adapter into its base model."""

import warnings
from pathlib import Path

from crucible_hydra.errors import CheckpointError
from crucible_hydra.local.launcher import require_local_extra
from crucible_hydra.tinker.adapter_files import ADAPTER_FILES, ADAPTER_WEIGHTS

NESTED = "model.language_model"


def merge_adapter(base_model: str, adapter_dir: Path, target_dir: Path) -> None:
    """Writes a plain float32 model with its tokenizer."""
    require_local_extra()
    if missing := [name for name in ADAPTER_FILES if not (adapter_dir / name).is_file()]:
        raise CheckpointError(f"{adapter_dir} lacks {' and '.join(missing)}. Download the checkpoint again.")

    import torch
    from peft import PeftModel
    from safetensors import safe_open

    from crucible_hydra.local.engine.model import load_network, load_tokenizer

    network = load_network(base_model)
    with safe_open(adapter_dir / ADAPTER_WEIGHTS, "pt") as saved:
        adapted = {name.removeprefix("base_model.model.").partition(".lora_")[0] for name in saved.keys()}  # noqa: SIM118
    modules = dict(network.named_modules())
    # Qwen3.5 is trained inside its vision model, but loads as a causal model without that level.
    renamed = {} if NESTED in modules else {f"^{NESTED}": "model"}
    adapted = {path.replace(NESTED, "model") if renamed else path for path in adapted}
    # PEFT would skip these without a word, and the result would not be the trained model.
    if unknown := sorted(path for path in adapted - modules.keys() if ".base_layer" not in path):
        raise CheckpointError(f"The adapter changes {unknown[0]}, which {base_model} lacks. Check its base model.")
    head = network.get_output_embeddings()
    if any(modules.get(path) is head for path in adapted) and head.weight is network.get_input_embeddings().weight:
        # Left tied, the output layer's update would change the input embeddings too.
        head.weight = torch.nn.Parameter(head.weight.clone(), requires_grad=False)
        network.config.tie_word_embeddings = network.config.get_text_config().tie_word_embeddings = False
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT corrects it layer by layer, and says so.
        merged = PeftModel.from_pretrained(network, adapter_dir, key_mapping=renamed or None).merge_and_unload()
    merged.save_pretrained(target_dir)
    load_tokenizer(base_model).save_pretrained(target_dir)
