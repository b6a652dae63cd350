"""Dense heads and their stages."""
