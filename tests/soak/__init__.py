"""Mixed load and faults on a prefill/decode pair, with every sample replayed on a quiet server."""
