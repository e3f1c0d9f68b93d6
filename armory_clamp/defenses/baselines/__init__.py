"""Published defenses. `armory_clamp.baselines` is their public name."""
