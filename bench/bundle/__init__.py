"""The parts of run.py. Those that import torch run in processes of their own."""
