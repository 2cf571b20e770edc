"""The web page, Prometheus metrics and health check that an auxiliary peer serves."""
