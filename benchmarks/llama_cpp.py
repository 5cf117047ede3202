"""llama.cpp as a peer: a model in its format, and the times of its own batched benchmark."""

import json
import os
import subprocess
import sys

import gguf


def write_gguf(model, file):
    """A Llama model in float32. It has no tokenizer, since the benchmark sends token ids."""
    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and transformers a head's two halves.
            weight = weight.view(-1, 2, config.head_dim // 2, config.hidden_size).transpose(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def time_llama_cpp(folder, file, settings, *, native, rows, prompt_tokens, new_tokens, threads):
    """The shortest time for each count in `rows`, which may repeat. Loading and a warm-up are not counted."""
    work = f"-npp {prompt_tokens} -ntg {new_tokens} -npl {','.join(map(str, rows))} -t {threads} -tb {threads}"
    context = f"-c {max(rows) * 256}"  # The least that it gives a row.
    command = [folder / "bin/llama-batched-bench", "-m", file, "--output-format", "jsonl"]
    libraries = " ".join(
        str(folder.absolute() / f"native/lib{name}.so.0") for name in ("ggml-base", "ggml-cpu", "ggml")
    )
    environment = os.environ | ({"LD_PRELOAD": libraries} if native else {})
    done = subprocess.run(
        [*command, *f"{work} {context} {settings}".split()], env=environment, capture_output=True, text=True
    )
    if done.returncode or "LD_PRELOAD" in done.stderr:
        sys.exit(f"llama.cpp failed:\n{done.stderr[-2000:]}")
    runs = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    return {count: min(run["t"] for run in runs if run["pl"] == count) for count in rows}
