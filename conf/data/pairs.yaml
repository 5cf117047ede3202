# Model-written data; examples/README.md describes it.
train: ${packaged:data/examples/pairs_train.jsonl}
eval: ${packaged:data/examples/pairs_eval.jsonl}
system: Route the message to a queue.
