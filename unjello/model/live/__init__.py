"""The live network: closed-form matching, weighted by small convolutions."""
