# GSM8K (Cobbe et al., 2021; MIT licence). Needs the hub extra.
train: hf:openai/gsm8k:main@train
test: hf:openai/gsm8k:main@test
eval_fraction: 0.03
