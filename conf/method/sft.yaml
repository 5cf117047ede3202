# Supervised training on the rows' answers.
name: sft
