# Model-written data; quickstart/README.md describes it.
train: ${packaged:data/quickstart/train.jsonl}
eval: ${packaged:data/quickstart/eval.jsonl}
test: ${packaged:data/quickstart/test.jsonl}
system: Route the message to a queue.
