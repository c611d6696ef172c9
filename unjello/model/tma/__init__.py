"""The network of "Event-Guided Rolling Shutter Correction with Time-Aware Cross-Attentions" (ACM MM 2024)."""
