"""One module per command. Each imports the pipeline inside its functions, so that `--help` responds immediately."""
