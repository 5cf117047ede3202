train_mlp: false
