"""Module replacements that are faster on a CPU."""
