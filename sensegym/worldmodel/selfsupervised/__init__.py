"""A Push-T model whose latent and dynamics are learned from frames and actions, with no pose label."""
