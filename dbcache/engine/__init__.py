"""Who is calling, in which request, at which step, for which guidance branch."""
