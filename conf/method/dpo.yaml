# Preference training on pairs of a chosen and a rejected answer.
name: dpo
