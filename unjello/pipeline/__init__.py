"""From a source through the synchronizer, the scheduler and a backend to the sinks. It does not use Qt."""
