"""How settings are read: each field's values, the peers' names for them, and config files."""
