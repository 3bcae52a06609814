"""The vacuity-barrier paper's six premises, measured for any Push-T world model."""
