"""General-purpose helpers with no knowledge of depth estimation."""
