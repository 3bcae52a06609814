"""Two learned Push-T world models, with the vacuity-barrier paper's corpus and baseline."""
