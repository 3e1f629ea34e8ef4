"""All that knows diffusers, torch's sharding, or a model family."""
