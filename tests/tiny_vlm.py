"""A random two-layer SmolVLM with the real tokenizer and template. A picture of up to 32 pixels takes 7 positions."""

SOURCE = "HuggingFaceTB/SmolVLM-256M-Instruct"


def save_tiny_vlm(folder):
    import torch
    from transformers import AutoProcessor, Idefics3Config, Idefics3ForConditionalGeneration

    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}, "image_seq_len": 4}
    try:
        processor = AutoProcessor.from_pretrained(SOURCE, local_files_only=True, **sizes)
    except (OSError, ValueError):
        processor = AutoProcessor.from_pretrained(SOURCE, **sizes)
    tokenizer = processor.tokenizer
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    shape["initializer_range"] = 0.2  # Wide enough that a picture, and an adapter, can move the loss.
    text = {"model_type": "llama", "vocab_size": len(tokenizer), "max_position_embeddings": 4096, "pad_token_id": None}
    config = Idefics3Config(
        vision_config=shape | {"image_size": 32, "patch_size": 8},
        text_config=shape | text | {"num_key_value_heads": 2, "eos_token_id": tokenizer.eos_token_id},
        image_token_id=processor.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
        scale_factor=2,
    )
    torch.manual_seed(0)
    Idefics3ForConditionalGeneration(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
