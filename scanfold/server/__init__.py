"""OpenAI's API over an `Engine`. It is reached through `scanfold serve`, and exports nothing."""
