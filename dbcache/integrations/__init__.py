"""dbcache inside other software: the plugins of serving stacks."""
