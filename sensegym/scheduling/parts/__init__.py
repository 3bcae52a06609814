"""Parts that schedulers are built from: error models, features, and the training of a small network."""
