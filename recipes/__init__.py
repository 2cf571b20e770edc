"""Research recipes. Each uses only what any package can: `potluck`, `potluck.tasks` and `potluck.commands`."""
