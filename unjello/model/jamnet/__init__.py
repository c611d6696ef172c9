"""JAMNet, from "Joint Appearance and Motion Learning for Efficient Rolling Shutter Correction" (CVPR 2023)."""
