"""General-purpose helpers: console output, the cache directory, files and nested configs."""
