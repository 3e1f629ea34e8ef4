"""A request as it runs: a session finds it, a rule decides each model call, and a pass decides each block call."""
