"""What several test files share. What the benchmarks need too is in potluck.testing."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
