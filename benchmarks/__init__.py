"""Speed and memory, measured beside a peer. Each module with a `main` is a command."""
