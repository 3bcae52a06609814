"""Push-T: its geometry, its physics (compiled, or gym-pusht's own), a controller and a planner."""
