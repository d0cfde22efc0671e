"""What a training loop or an evaluation asks: rollouts, updates of weights, and scores."""
