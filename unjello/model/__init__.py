"""The correction network: its inputs, weights, engines and training."""
