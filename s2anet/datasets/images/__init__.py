"""Image files: decoding, bit depth and georeferences."""
