"""Moving scenes, and the frame and event cameras that watch them."""
