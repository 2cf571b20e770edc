"""The auxiliary peer's jobs, each run as a module. Their slow imports wait until their priority is low."""
