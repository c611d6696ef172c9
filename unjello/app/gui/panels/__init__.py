"""The tabs beside the panes."""
