"""The sensing core: worlds, the ledger of senses and violations, and their Gymnasium faces."""
