"""Detection metrics under the DOTA devkit's protocol, as functions of NumPy records."""
