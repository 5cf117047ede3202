name: HuggingFaceTB/SmolVLM-256M-Instruct
