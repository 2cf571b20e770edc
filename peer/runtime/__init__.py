"""The life of a peer's main process: joining a run, reporting on it, and stopping. Nothing here imports torch."""
