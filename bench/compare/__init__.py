"""The parts of compare_peers.py. Only `engines` imports the peers, each in its own process."""
